/// How folders of images differ from their index.
#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <string>
#include <vector>

#include <vit/data/image_folder.hpp>

#include "../common/problems.hpp"
#include "image_index.hpp"

namespace examples {

struct Changes {
  std::vector<IndexedFile> to_embed{};  ///< new and changed images, in the order of their paths
  std::vector<bool> to_drop{};          ///< by row: changed and deleted images
  vit::Index deleted = 0;
};

/// The images that the named folders hold now.
class FolderScan {
 public:
  FolderScan(const std::vector<vit::Path>& named, Problems& problems) : problems_(problems) {
    for (const vit::Path& path : named) add(path);
  }

  Changes changes_to(const ImageIndex& index) {
    Changes changes{.to_drop = std::vector<bool>(index.size())};
    std::map<vit::Path, vit::Index> kept;  // rows, by the folder that may be an unmounted disk
    for (vit::Index row = 0; row < index.size(); ++row) {
      const IndexedFile old = index.file(row);
      if (const auto found = images_.find(old.path); found != images_.end()) {
        Image& now = found->second;
        const bool same =
            now.stamp.size == old.stamp.size && now.stamp.modified == old.stamp.modified;
        changes.to_drop[row] = !same;
        now.is_indexed |= same;
      } else if (is_deleted(old, kept)) {
        changes.to_drop[row] = true;
        ++changes.deleted;
      }
    }
    for (const auto& [folder, rows] : kept) {
      problems_.report(vit::text(folder, " may be a disk that is not mounted, so its ", rows,
                                 " images stay in the index"));
    }
    for (const auto& [path, image] : images_) {
      if (!image.is_indexed) changes.to_embed.push_back({image.stamp, path});
    }
    return changes;
  }

 private:
  using FileClock = std::filesystem::file_time_type::clock;

  struct Image {
    IndexedFile::Stamp stamp;
    bool is_indexed = false;
  };

  /// Nanoseconds since 1970. Each standard library has its own epoch, whole seconds from that.
  static std::int64_t unix_time(FileClock::time_point time) {
    using namespace std::chrono;
    static const auto epoch = round<seconds>(system_clock::now().time_since_epoch() -
                                             FileClock::now().time_since_epoch());
    return duration_cast<nanoseconds>(time.time_since_epoch() + epoch).count();
  }

  /// What the paths under a folder start with.
  static std::string prefix(const vit::Path& folder) { return vit::utf8(folder / ""); }

  /// A folder has one name in the index, however it is typed.
  void add(const vit::Path& named) {
    std::error_code error;
    const vit::Path path = std::filesystem::canonical(named, error);
    try {
      vit::require(!error, "cannot read ", named, ": ", error.message());
      if (!is_directory(path)) return add_image(path);
      vit::Skipped skipped;
      const std::vector<vit::Path> found = vit::find_images(path, skipped);
      for (const std::string& problem : skipped.unreadable) problems_.report(problem);
      for (const vit::Path& file : found) add_image(file);
      if (!std::filesystem::is_empty(path)) searched_.push_back(prefix(path));
      vit::require(!found.empty(), "there are no images in ", named);
    } catch (const vit::Error& problem) {
      problems_.report(problem.what());
      if (error) missing_.push_back(prefix(weakly_canonical(absolute(named), error)));
    }
  }

  /// The stamp is taken before the image is read, so a later change cannot go unseen.
  void add_image(const vit::Path& file) {
    std::error_code error;
    const auto size = static_cast<std::int64_t>(file_size(file, error));
    const auto modified = error ? FileClock::time_point{} : last_write_time(file, error);
    if (error) return problems_.report(vit::text("cannot read ", file, ": ", error.message()));
    images_[vit::utf8(file)] = {{size, unix_time(modified), unix_time(FileClock::now())}};
  }

  /// For a file that was not found. Embedding it again is slow, so any doubt keeps its row.
  bool is_deleted(const IndexedFile& file, std::map<vit::Path, vit::Index>& kept) const {
    const auto holds = [&](const std::string& folder) { return file.path.starts_with(folder); };
    if (std::none_of(searched_.begin(), searched_.end(), holds) ||
        std::any_of(missing_.begin(), missing_.end(), holds))
      return false;

    std::error_code error;
    const auto is_gone = [&](const vit::Path& path) {
      return symlink_status(path, error).type() == std::filesystem::file_type::not_found;
    };
    vit::Path nearest = vit::path_of(file.path);
    if (!is_gone(nearest)) return false;  // as in a hidden or unreadable folder
    while (is_gone(nearest) && nearest.has_relative_path()) nearest = nearest.parent_path();
    const std::int64_t modified = unix_time(last_write_time(nearest, error));
    if (error) return false;  // as for a link to a disk that is not there

    // Deleting from a folder updates its time. One that has lost all its images without that is
    // another folder: the one that a disk was mounted over.
    constexpr std::int64_t kCoarsestTick = 2'000'000'000;  // FAT's
    const auto next = images_.lower_bound(prefix(nearest));
    const bool has_images = next != images_.end() && next->first.starts_with(prefix(nearest));
    if (has_images || modified >= file.stamp.indexed - kCoarsestTick) return true;
    ++kept[nearest];
    return false;
  }

  Problems& problems_;
  std::map<std::string, Image> images_;
  std::vector<std::string> searched_;  // without empty folders, which may be mount points
  std::vector<std::string> missing_;
};

}  // namespace examples
