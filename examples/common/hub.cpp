#include "hub.hpp"

#include <chrono>
#include <fstream>
#include <iostream>
#include <thread>

#include <vit/vit.hpp>

#include "download_bar.hpp"
#include "http.hpp"

namespace examples {
namespace {

namespace fs = std::filesystem;
using vit::Path;

/// Without the blanks and the CR that an `.env` file may leave around it.
std::string variable(const char* name, const std::string& fallback = "") {
  const std::u8string value = vit::os::variable(name).u8string();
  const std::size_t first = value.find_first_not_of(u8" \t\r\n");
  if (first == std::string::npos) return fallback;
  return {&value[first], &value[value.find_last_not_of(u8" \t\r\n")] + 1};
}

Path folder_in(const char* name, const Path& fallback) {
  std::string value = variable(name);
  if (value.starts_with("~/")) value.replace(0, 1, variable("HOME", variable("USERPROFILE", ".")));
  return value.empty() ? fallback : vit::path_of(value);
}

Path home_folder() {
  const Path user = folder_in("HOME", folder_in("USERPROFILE", "."));
  return folder_in("HF_HOME", folder_in("XDG_CACHE_HOME", user / ".cache") / "huggingface");
}

Path cache_folder() { return folder_in("HF_HUB_CACHE", home_folder() / "hub"); }

/// From the environment, or from `hf auth login`.
std::string token() {
  std::string saved;
  std::ifstream(home_folder() / "token") >> saved;
  return variable("HF_TOKEN", saved);
}

bool is_offline() {
  std::string value = variable("HF_HUB_OFFLINE");
  for (char& letter : value)
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

/// One that can stand in a URL and in a path as it is.
bool is_plain_word(std::string_view word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  };
  return !word.empty() && word.front() != '.' && std::all_of(word.begin(), word.end(), plain);
}

/// One model's place in the cache, in the layout that Python's huggingface_hub shares:
/// `refs/main` names a commit, and `snapshots/COMMIT` has its files.
class CachedModel {
 public:
  CachedModel(const std::string& owner, const std::string& model)
      : name_(owner + '/' + model), root_(cache_folder() / ("models--" + owner + "--" + model)) {
    if (!fs::exists(reference())) return;
    std::istringstream(vit::read_file(reference(), 256)) >> commit_;
    vit::require(is_plain_word(commit_), reference(), " is damaged; remove it");
    revision_ = commit_;
  }

  Path complete() {
    const bool is_new = commit_.empty();
    vit::fetch_model_files(name_, [&](const std::string& file) { return fetch(file); });
    if (is_new) {
      vit::create_folder(reference().parent_path());
      vit::write_file(reference(), commit_);
    }
    return snapshot();
  }

 private:
  Path reference() const { return root_ / "refs" / "main"; }
  Path snapshot() const { return root_ / "snapshots" / commit_; }
  Path absence_marker(const std::string& file) const {
    return root_ / ".no_exist" / commit_ / file;
  }
  bool is_known(const std::string& file) const {
    const auto has = [&](const std::string& name) { return fs::exists(snapshot() / name); };
    // Whoever fetched the second of such a pair had no use for the first.
    return !commit_.empty() && (has(file) || fs::exists(absence_marker(file)) ||
                                (file == vit::kWeightsFile && has(vit::kShardIndexFile)) ||
                                (file == vit::kProcessorFile && has(vit::kPreprocessorFile)));
  }

  std::optional<Path> fetch(const std::string& file) {
    vit::require(is_plain_word(file), name_, " has a file with a strange name");
    if (!is_known(file)) lock();
    if (!is_known(file)) download(file);  // unless the process that had the lock just did
    return fs::exists(snapshot() / file) ? std::optional(snapshot() / file) : std::nullopt;
  }

  void lock() {
    if (lock_ != nullptr) return;
    vit::require(!is_offline(), name_, " is no folder, and not whole in ", cache_folder(),
                 ", and HF_HUB_OFFLINE is set");
    vit::create_folder(staging_folder());
    lock_ = vit::os::open(staging_folder() / "vit.lock", "a");
    vit::require_io(lock_ != nullptr, "write in", staging_folder());
    for (bool said = false; !vit::os::try_lock(lock_.get()); said = true) {
      if (!said) std::cerr << "waiting for another download of " << name_ << '\n';
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    // What a killed process left.
    for (const auto& entry : fs::directory_iterator(staging_folder())) {
      if (entry.path().extension() == vit::AtomicFile::kExtension) fs::remove(entry.path());
    }
  }

  /// Where files are until they are whole.
  Path staging_folder() const { return cache_folder() / ".locks" / root_.filename(); }

  void download(const std::string& file) {
    std::string endpoint = variable("HF_ENDPOINT", "https://huggingface.co");
    if (endpoint.ends_with('/')) endpoint.pop_back();
    const std::string url = vit::text(endpoint, '/', name_, "/resolve/", revision_, '/', file);
    vit::AtomicFile output(staging_folder() / file);
    DownloadBar bar(file);
    Response response =
        http_get({.url = url,
                  .most_bytes = std::uint64_t{1} << (file.ends_with(".json") ? 24 : 37),
                  .token = token(),
                  .on_progress = [&](auto done, auto total) { bar.show(done, total); }},
                 output);
    // S3 answers so for a missing file, and most models have no such file.
    if (response.status == 403 && file == vit::kProcessorFile) return;
    if (response.status == 404 && file != vit::kConfigFile) {
      if (response.headers["x-error-code"] == "EntryNotFound") {
        vit::create_folder(absence_marker(file).parent_path());
        vit::write_file(absence_marker(file), "");
      }
      // Without that header a mirror may just lack it today, and the defaults could be wrong.
      vit::require(file != vit::kPreprocessorFile || is_known(file), "cannot download ", url,
                   ", and the server does not say that the model has no such file");
      return;
    }
    const bool refused = response.status == 401 || response.status == 403 || response.status == 404;
    vit::require(response.status == 200,
                 refused ? name_ +
                               " is no folder, and the hub gives no such model (a private or gated "
                               "one needs HF_TOKEN): "
                         : "cannot download ",
                 url, " answers ", response.status);

    // The hub tags a large file with its SHA-256.
    const std::string tag = response.headers.contains("x-linked-etag")
                                ? response.headers["x-linked-etag"]
                                : response.headers["etag"];
    const bool has_hash = tag.size() == 66 && file.ends_with(".safetensors") &&
                          tag.find_first_not_of("\"0123456789abcdef") == std::string::npos;
    vit::require(!has_hash || tag.substr(1, 64) == response.sha256, url,
                 " arrived damaged: its SHA-256 is ", response.sha256, ", not ", tag);

    const std::string commit =
        response.headers.emplace("x-repo-commit", commit_.empty() ? "main" : commit_).first->second;
    vit::require(is_plain_word(commit) && (commit_.empty() || commit == commit_), name_,
                 " changed during its download; try again");
    commit_ = commit;
    output.finish();
    try {
      if (!has_hash) vit::expect_whole_model_file(output.partial_path(), file);
    } catch (const vit::Error& error) {
      vit::fail(url, " arrived damaged: ", error.what());
    }
    vit::create_folder(snapshot());
    fs::rename(output.partial_path(), snapshot() / file);
  }

  std::string name_;
  Path root_;
  std::string commit_;
  std::string revision_ = "main";
  vit::os::File lock_;
};

}  // namespace

Path find_model(const std::string& name) {
  Path folder = vit::path_of(name);
  if (fs::is_directory(folder)) return folder;
  vit::require(!fs::exists(folder), folder,
               " is a file; a model is a folder with config.json and model.safetensors");
  const std::size_t slash = name.find('/');
  const std::string owner = name.substr(0, slash);
  const std::string model = slash == std::string::npos ? "" : name.substr(slash + 1);
  vit::require(is_plain_word(owner) && is_plain_word(model), "there is no folder ", folder,
               ", and that is not a hub name such as google/vit-base-patch16-224");
  return CachedModel(owner, model).complete();
}

}  // namespace examples
