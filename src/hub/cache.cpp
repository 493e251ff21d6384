#include "cache.hpp"

#include <fstream>

#include "strings.hpp"
#include "vit/models/model_files.hpp"
#include "vit/nn/weights.hpp"

#ifndef _WIN32
#include <sys/file.h>
#endif

namespace vit::hub {
namespace {

namespace fs = std::filesystem;

/// Not Python's `.incomplete` alone: it does not take our lock, and may write the same blob.
constexpr std::string_view kPartialSuffix = ".vit.incomplete";

void hard_link_or_copy(const Path& from, const Path& to) {
  std::error_code unsupported;
  fs::create_hard_link(from, to, unsupported);
  if (unsupported) fs::copy_file(from, to);
}

}  // namespace

HubCache::HubCache(const HubName& name, const HubSettings& settings, DownloadObserver& observer)
    : name_(name),
      root_(settings.cache / ("models--" + name.owner + "--" + name.model)),
      symlinks_(settings.symlinks),
      observer_(observer) {}

std::string HubCache::read_ref() const {
  std::string commit;
  std::ifstream(ref()) >> commit;
  return is_plain_word(commit) ? commit : "";
}

void HubCache::write_ref(const std::string& commit) const {
  if (read_ref() == commit) return;
  try {
    create_folder(ref().parent_path());
    write_file(ref(), commit);
  } catch (const Error& error) {
    observer_.notice(error.what());  // a read-only cache still serves the snapshot
  }
}

std::optional<Path> HubCache::find(const std::string& commit, const std::string& file) const {
  require(is_plain_word(file), name_.text(), " has a file with a strange name");
  const Path path = snapshot(commit) / file;
  return fs::exists(path) ? std::optional(path) : std::nullopt;
}

bool HubCache::knows(const std::string& commit, const std::string& file) const {
  // Whoever fetched the second of such a pair had no use for the first.
  return find(commit, file) || fs::exists(root_ / ".no_exist" / commit / file) ||
         (file == kWeightsFile && find(commit, kShardIndexFile)) ||
         (file == kProcessorFile && find(commit, kPreprocessorFile));
}

void HubCache::mark_absent(const std::string& commit, const std::string& file) const {
  // The mark only saves a request, so a read-only cache does without.
  std::error_code ignored;
  fs::create_directories(root_ / ".no_exist" / commit, ignored);
  os::open(root_ / ".no_exist" / commit / file, "w");
}

std::string HubCache::what_is_missing(const std::string& commit, FetchFiles files) const {
  if (commit.empty()) return "it was never downloaded in full";
  try {
    files(name_.text(), [&](const std::string& file) { return find(commit, file); });
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

HubCache::~HubCache() {
#ifndef _WIN32
  // Closing is not enough: a child that was forked meanwhile has the same open file.
  if (lock_ != nullptr) flock(fileno(lock_.get()), LOCK_UN);
#endif
}

void HubCache::lock() {
  if (lock_ != nullptr) return;
  // Python calls a model's folder without `snapshots` corrupt.
  for (const char* folder : {"blobs", "snapshots"}) create_folder(root_ / folder);
  os::File file = os::open(root_ / ".vit.lock", "a");
  require_io(file != nullptr, "write in", root_);
  for (bool said = false; !os::try_lock(file.get()); said = true) {
    if (!said) observer_.notice("waiting for another download of " + name_.repository());
    sleep(std::chrono::milliseconds(100), observer_);
  }
  lock_ = std::move(file);
}

Path HubCache::partial(const std::string& id) const { return blob(id) += kPartialSuffix; }

bool HubCache::adopt(const std::string& file, const std::string& hash) const {
  for (const auto& folder : fs::directory_iterator(root_ / "snapshots")) {
    const Path copy = folder.path() / file;
    if (!fs::is_regular_file(fs::symlink_status(copy)) || sha256(InputFile(copy)) != hash) continue;
    fs::remove(partial(hash));
    hard_link_or_copy(copy, partial(hash));
    fs::rename(partial(hash), blob(hash));
    return true;
  }
  return false;
}

void HubCache::link(const std::string& id, bool is_new, const std::string& commit,
                    const std::string& file) const {
  create_folder(snapshot(commit));
  // Renamed into place, because a copy takes time and a dangling link may be in the way.
  Path staged = partial("link");
  fs::remove(staged);
  std::error_code unsupported;
  if (symlinks_) fs::create_symlink(Path("..") / ".." / "blobs" / id, staged, unsupported);
  if (!symlinks_ || unsupported) {
    if (is_new) {
      staged = blob(id);
    } else {
      hard_link_or_copy(blob(id), staged);
    }
  }
  fs::rename(staged, snapshot(commit) / file);
}

void HubCache::remove_partials() const {
  if (lock_ == nullptr) return;
  for (const auto& entry : fs::directory_iterator(root_ / "blobs")) {
    if (utf8(entry.path()).ends_with(kPartialSuffix)) fs::remove(entry.path());
  }
}

}  // namespace vit::hub
