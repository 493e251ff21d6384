#pragma once

/// A run's epochs as JSON, and the two files that get a line for each.

#include "vit/io/json.hpp"
#include "vit/report/metrics.hpp"

namespace vit::detail {

inline Json to_json(const EpochMetrics& epoch) {
  Json json = {{"epoch", epoch.epoch}, {"seconds", epoch.seconds}};
  for (const auto& [name, value] : epoch.train) json["train_" + name] = value;
  for (const auto& [name, value] : epoch.test) json["test_" + name] = value;
  json["train_loss"] = epoch.train_loss;
  if (epoch.test_loss) json["test_loss"] = *epoch.test_loss;
  return json;
}

inline EpochMetrics read_epoch(const JsonValue& json) {
  constexpr double kNull = std::numeric_limits<double>::quiet_NaN();  // JSON has no NaN
  const auto metrics = [&](const std::string& prefix) {
    Metrics found;
    for (const std::string& key : json.keys()) {
      if (key.starts_with(prefix) && key != prefix + "loss")
        found[key.substr(prefix.size())] = json.value_or(key, kNull);
    }
    return found;
  };
  return {json["epoch"].as<int>(),
          json["train_loss"].as<double>(),
          json.has("test_loss") ? std::optional(json["test_loss"].as<double>()) : std::nullopt,
          json["seconds"].as<double>(),
          metrics("train_"),
          metrics("test_")};
}

inline std::string to_lines(std::span<const EpochMetrics> epochs) {
  std::string lines;
  for (const EpochMetrics& epoch : epochs) lines += to_text(to_json(epoch)) + '\n';
  return lines;
}

inline History from_lines(const std::string& lines, const std::string& source) {
  History epochs;
  std::istringstream in(lines);
  for (std::string line; std::getline(in, line);)
    epochs.push_back(read_epoch({parse_json(line, source), source}));
  return epochs;
}

/// The user's `metrics` file. Nothing in it is ever overwritten.
class MetricsFile {
 public:
  /// The number of its bytes, which must be the first of `lines`.
  static std::size_t expect_start_of(const std::string& lines, const Path& path) {
    if (!std::filesystem::is_regular_file(path)) return 0;
    const InputFile file(path);
    require(file.size() <= lines.size() && lines.starts_with(file.read_all(lines.size())), path,
            " holds something other than this run's metrics; choose another file");
    return file.size();
  }

  MetricsFile(const Path& path, const History& so_far) : path_(path) {
    const std::string lines = to_lines(so_far);
    const std::size_t written = expect_start_of(lines, path);
    file_ = os::open(path, "ab");
    require_io(file_ != nullptr, "write", path);
    require(!std::filesystem::is_regular_file(path) || os::try_lock(file_.get()),
            "another run is writing to ", path);
    append(lines.substr(written));
  }

  void append(const std::string& lines) const {
    require_io(std::fputs(lines.c_str(), file_.get()) >= 0 && std::fflush(file_.get()) == 0,
               "write", path_);
  }

 private:
  Path path_;
  os::File file_;
};

/// The early epochs of a long run, which each checkpoint would otherwise write again. The
/// checkpoint says how much of this file counts, so a crash while it grows costs nothing.
struct HistoryArchive {
  static constexpr std::size_t kMostInACheckpoint = 200;  // epochs

  Path path;
  std::size_t epochs = 0;
  std::uint64_t bytes = 0;

  void update(const History& history) {
    if (history.size() - epochs <= kMostInACheckpoint) return;
    const std::string lines = to_lines(std::span(history).subspan(epochs));
    const os::File file = os::open(path, "ab");
    std::error_code error;
    if (file != nullptr) std::filesystem::resize_file(path, bytes, error);
    require_io(file != nullptr && !error && std::fputs(lines.c_str(), file.get()) >= 0 &&
                   os::sync(file.get()),
               "write", path);
    epochs = history.size();
    bytes += lines.size();
  }

  History read(std::uint64_t length) {
    if (length == 0) return {};
    const InputFile file(path);
    require(length <= file.size(), path, " is cut short: its checkpoint needs ", length, " bytes");
    std::string lines(length, '\0');
    file.read(lines.data(), 0, length);
    History history = from_lines(lines, text(path));
    epochs = history.size();
    bytes = length;
    return history;
  }
};

}  // namespace vit::detail
