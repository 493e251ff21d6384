#pragma once

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <string>

#include "vit/io/file.hpp"
#include "vit/nn/weights.hpp"

namespace vit {

/// Makes the folder `parent`/N, with N one above the highest number there.
inline Path new_run_folder(const Path& parent) {
  create_folder(parent);
  Index highest = 0;
  for (const auto& entry : std::filesystem::directory_iterator(parent)) {
    const std::string name = utf8(entry.path().filename());
    int number = 0;
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data(), end, number).ptr == end)
      highest = std::max<Index>(highest, number);
  }
  while (true) {  // another run may take a number first
    Path folder = parent / std::to_string(++highest);
    std::error_code error;
    if (std::filesystem::create_directory(folder, error)) return folder;
    if (error) fail("cannot create the folder ", folder, ": ", error.message());
  }
}

/// The folder that a run writes to, held against other processes while this object lives.
class RunFolder {
 public:
  static constexpr const char* kCheckpoint = "checkpoint.safetensors";

  RunFolder(Path folder, bool resume) : folder_(std::move(folder)) {
    create_folder(folder_);
    lock_ = os::open(folder_ / ".lock", "a");
    require_io(lock_ != nullptr, "write in", folder_);
    require(os::try_lock(lock_.get()), "another run is writing to ", folder_);

    if (has_checkpoint()) {
      require(resume, folder_, " already holds a run; resume it, or choose another folder");
    } else {
      // A run writes its checkpoint first, so these are not from an earlier try at this one.
      for (const Path& file : {folder_ / kWeightsFile, folder_ / kConfigFile, report(), best(),
                               history(), embeddings()}) {
        require(!std::filesystem::exists(file), folder_, " already holds a ", utf8(file.filename()),
                ", and no checkpoint to resume; choose another folder");
      }
    }
    remove_partial_files(folder_);
    if (std::filesystem::is_directory(best())) remove_partial_files(best());
  }

  const Path& path() const { return folder_; }
  Path checkpoint() const { return folder_ / kCheckpoint; }
  Path embeddings() const { return folder_ / "checkpoint.embeddings"; }
  Path history() const { return folder_ / "checkpoint.history.jsonl"; }
  Path report() const { return folder_ / "report.html"; }
  Path best() const { return folder_ / "best"; }
  bool has_checkpoint() const { return std::filesystem::exists(checkpoint()); }

 private:
  /// What a killed run was writing.
  void remove_partial_files(const Path& folder) const {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      if (entry.path().extension() != AtomicFile::kExtension) continue;
      const Path target = folder / entry.path().stem().stem();
      for (const Path& own :
           {checkpoint(), report(), folder / kWeightsFile, folder / kConfigFile}) {
        if (target == own) std::filesystem::remove(entry.path());
      }
    }
  }

  Path folder_;
  os::File lock_;
};

}  // namespace vit
