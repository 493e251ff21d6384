#include "model.hpp"

#include "cache.hpp"
#include "client.hpp"
#include "strings.hpp"
#include "vit/models/model_files.hpp"
#include "vit/models/model_folder.hpp"
#include "vit/nn/weights.hpp"

namespace vit::hub {
namespace {

namespace fs = std::filesystem;
using Patience = HubClient::Patience;

class HubModel {
 public:
  HubModel(const HubName& name, const HubSettings& settings, DownloadObserver& observer,
           FetchFiles files)
      : name_(name),
        settings_(settings),
        observer_(observer),
        files_(files),
        cache_(name, settings, observer),
        client_(name, settings, observer) {}

  Path folder() {
    const bool pinned = is_hash(name_.revision);
    const std::string known = pinned ? name_.revision : cache_.read_ref();
    const std::string missing = cache_.what_is_missing(known, files_);
    if (missing.empty()) cached_ = known;
    if (settings_.offline) {
      const char* reason = "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set";
      require(missing.empty(), reason, ", and ", name_.text(), " is no folder, and not usable in ",
              settings_.cache, ": ", missing);
      return pinned ? cache_.snapshot(cached_) : unchecked(reason);
    }
    if (pinned) return complete(name_.revision);

    const RemoteFile config = look_up_config();
    if (!config.exists()) {
      // Only these two answers show that the cached model is out of date.
      const bool gone = config.is_absent_for_good() ||
                        config.response.header("x-error-code") == "RevisionNotFound";
      if (!gone && !cached_.empty()) return unchecked(client_.explain(config));
      fail("cannot download ", name_.text(), ": ", client_.explain(config), way_back());
    }
    return config.commit().empty() ? without_commit() : complete(config.commit());
  }

 private:
  /// A model's config, or a PEFT adapter's.
  RemoteFile look_up_config() {
    const Patience patience = cached_.empty() ? Patience::retry : Patience::quick;
    RemoteFile config = client_.look_up(name_.revision, kConfigFile, patience);
    if (!config.is_absent_for_good()) return config;
    RemoteFile adapter = client_.look_up(name_.revision, kAdapterConfigFile, patience);
    return adapter.is_absent_for_good() ? config : adapter;
  }

  Path unchecked(const std::string& reason) {
    observer_.notice(text("using the cached ", name_.text(), " unchecked: ", reason));
    return cache_.snapshot(cached_);
  }

  std::string way_back() const {
    return cached_.empty() ? "" : "; with HF_HUB_OFFLINE=1 the cached version is used";
  }

  /// A plain file server, or a network's login page. Its snapshot is named after the revision.
  Path without_commit() {
    if (!cached_.empty()) {
      const Path folder = unchecked("the server names no commit");
      return is_hash(cached_) ? folder : complete(cached_);
    }
    const std::string stand_in =
        is_plain_word(name_.revision) ? name_.revision : "revision-" + sha256(name_.revision);
    cache_.lock();
    // What an earlier try left there may be of another version.
    if (!cache_.what_is_missing(stand_in, fetch_model_files).empty())
      fs::remove_all(cache_.snapshot(stand_in));
    return complete(stand_in);
  }

  /// The ref moves last, so that it never names half a model.
  Path complete(const std::string& commit) {
    try {
      files_(name_.text(), [&](const std::string& file) {
        if (!cache_.knows(commit, file)) fetch(commit, file);
        return cache_.find(commit, file);
      });
    } catch (const DownloadCancelled&) {
      throw;
    } catch (const Error& error) {
      // All that a whole snapshot can lack is a file that the model may not even have.
      if (commit == cached_) return unchecked(error.what());
      fail(error.what(), way_back());
    }
    if (!is_hash(name_.revision)) cache_.write_ref(commit);
    cache_.remove_partials();
    return cache_.snapshot(commit);
  }

  void fetch(const std::string& commit, const std::string& file) {
    // By commit, so that a push meanwhile cannot mix two versions.
    const RemoteFile remote =
        client_.look_up(is_hash(commit) ? commit : name_.revision, file,
                        commit == cached_ ? Patience::quick : Patience::retry);
    require(!is_hash(commit) || remote.commit().empty() || remote.commit() == commit, remote.url,
            " is answered from another commit, ", remote.commit());
    if (remote.exists()) return install(commit, remote);
    // S3 answers 403 for a missing file, and most models have no processor file.
    const bool absent =
        (file != kConfigFile || remote.is_absent_for_good()) &&
        (remote.response.is(404) || (remote.response.is(403) && file == kProcessorFile));
    require(absent, "cannot download ", name_.text(), ": ", client_.explain(remote));
    if (remote.is_absent_for_good() && is_hash(commit)) cache_.mark_absent(commit, file);
  }

  void install(const std::string& commit, const RemoteFile& remote) {
    cache_.lock();
    if (cache_.find(commit, remote.name)) return;  // by the process that had the lock

    // A hash names the blob, as in Python. Any other ETag is unique only for its own URL.
    const std::string etag = remote.etag();
    const std::string version = etag.empty() ? commit : etag;
    const bool is_versioned = !etag.empty() || is_hash(commit);
    const std::string id = is_hash(etag) ? etag : sha256(remote.name + '\n' + version);
    const Path blob = cache_.blob(id);
    const Path partial = cache_.partial(id);
    if (!is_versioned) fs::remove(partial);

    const bool is_new = !is_versioned || !fs::exists(blob) ||
                        remote.size().value_or(fs::file_size(blob)) != fs::file_size(blob);
    if (is_new && !(is_hex(etag, 64) && cache_.adopt(remote.name, etag))) {
      client_.download(remote, partial);
      fs::rename(partial, blob);
    }
    cache_.link(id, is_new, commit, remote.name);
  }

  const HubName& name_;
  const HubSettings& settings_;
  DownloadObserver& observer_;
  FetchFiles files_;
  HubCache cache_;
  HubClient client_;
  std::string cached_;  ///< the revision's snapshot, if the cache has it whole
};

}  // namespace

Path hub_model(const HubName& name, const HubSettings& settings, DownloadObserver& observer,
               FetchFiles files) {
  Path folder = HubModel(name, settings, observer, files).folder();
  observer.throw_if_cancelled();
  return folder;
}

}  // namespace vit::hub
