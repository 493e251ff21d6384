#pragma once

#include "download.hpp"
#include "settings.hpp"
#include "vit/models/model_files.hpp"

namespace vit::hub {

/// One model's folder in the cache, in huggingface_hub's layout: `refs/REVISION` names a commit,
/// `snapshots/COMMIT/FILE` links to `blobs/ETAG`, and `.no_exist/COMMIT/FILE` marks an absent file.
class HubCache {
 public:
  HubCache(const HubName& name, const HubSettings& settings, DownloadObserver& observer);
  ~HubCache();
  HubCache(const HubCache&) = delete;
  HubCache& operator=(const HubCache&) = delete;

  /// The snapshot that the revision stood for when last seen, or nothing.
  std::string read_ref() const;
  void write_ref(const std::string& commit) const;

  Path snapshot(const std::string& commit) const { return root_ / "snapshots" / commit; }
  std::optional<Path> find(const std::string& commit, const std::string& file) const;
  /// Whether the snapshot has the file, or is known not to need it.
  bool knows(const std::string& commit, const std::string& file) const;
  void mark_absent(const std::string& commit, const std::string& file) const;
  /// Why the snapshot is not a whole model, or nothing if it is.
  std::string what_is_missing(const std::string& commit, FetchFiles files) const;

  /// Waits for other threads and processes, and then holds them off for this object's life. The
  /// functions below need it.
  void lock();
  Path blob(const std::string& id) const { return root_ / "blobs" / id; }
  /// Where a blob is until it is whole.
  Path partial(const std::string& id) const;
  /// Makes the blob from a snapshot's own copy of `file` with that SHA-256, if there is one.
  bool adopt(const std::string& file, const std::string& hash) const;
  /// Puts a blob in a snapshot. Without symbolic links, a new blob moves there.
  void link(const std::string& id, bool is_new, const std::string& commit,
            const std::string& file) const;
  /// Removes what downloads of other versions left. Does nothing without the lock.
  void remove_partials() const;

 private:
  Path ref() const { return root_ / "refs" / path_of(name_.revision); }

  HubName name_;
  Path root_;
  bool symlinks_;
  DownloadObserver& observer_;
  os::File lock_;
};

}  // namespace vit::hub
