#pragma once

#include "vit/train/run_state.hpp"

namespace vit::detail {

/// A line of JSON for each epoch. For `.impl.hpp` files alone.
class MetricsFile {
 public:
  /// A slip in the path must not cost a model or a data set.
  static void expect_replaceable(const Path& path) {
    if (!std::filesystem::is_regular_file(path)) return;
    const InputFile file(path);
    constexpr std::string_view kStart = R"({"epoch":)";
    std::string start(std::min<std::uint64_t>(file.size(), kStart.size()), ' ');
    file.read(start.data(), 0, start.size());
    require(kStart.starts_with(start), path,
            " holds something other than metrics; choose another file");
  }

  MetricsFile(const Path& path, const History& so_far) : path_(path), file_(os::open(path, "w")) {
    require_io(file_ != nullptr, "write", path);
    for (const EpochMetrics& metrics : so_far) write(metrics);
  }

  void write(const EpochMetrics& metrics) const {
    const std::string line = to_text(to_json(metrics)) + '\n';
    require_io(std::fputs(line.c_str(), file_.get()) >= 0 && std::fflush(file_.get()) == 0, "write",
               path_);
  }

 private:
  Path path_;
  os::File file_;
};

}  // namespace vit::detail
