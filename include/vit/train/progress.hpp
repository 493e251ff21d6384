#pragma once

#include <cmath>
#include <cstdio>
#include <iomanip>
#include <string>
#include <utility>

#include "vit/core/format.hpp"
#include "vit/core/os.hpp"
#include "vit/train/task.hpp"

namespace vit {

/// Shows a run on standard output: a line an epoch and, on a terminal, a bar while it trains.
class Progress {
 public:
  /// mpirun makes even a log file look like a terminal, so a rank gets no bar.
  Progress(const Task& task, bool quiet, bool is_rank, int epochs, Index samples)
      : task_(task),
        quiet_(quiet),
        epochs_(epochs),
        samples_(samples),
        terminal_(!is_rank && os::is_terminal(stdout)) {}
  ~Progress() { write(""); }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void line(const std::string& content) { write(content + '\n'); }

  void introduce(const Facts& facts) {
    for (const auto& [name, value] : facts) line(text(std::left, std::setw(7), name, ' ', value));
  }

  void saved(const Path& report) {
    line(text("saved the model and ", utf8(report.filename()), " in ", utf8(report.parent_path())));
  }

  /// For a pass that is not an epoch.
  void during(const char* work, Index done, Index all, double seconds) {
    show_bar(text(work, ' ', bar(done, all)), static_cast<double>(done) / seconds, all - done);
  }

  /// `so_far` has the averages of the `done` samples of this epoch.
  void during_epoch(const EpochMetrics& so_far, Index done) {
    if (!terminal_ || quiet_) return;
    show_bar(text(so_far.epoch, '/', epochs_, ' ', bar(done, samples_), " loss ",
                  decimals(so_far.train_loss, 3), task_.epoch_summary(so_far, false)),
             static_cast<double>(done) / so_far.seconds,
             (epochs_ - so_far.epoch + 1) * samples_ - done);
  }

  void after_epoch(const EpochMetrics& metrics, bool validating) {
    line(text("epoch ", std::setw(static_cast<int>(text(epochs_).size())), metrics.epoch, '/',
              epochs_, "  loss ", decimals(metrics.train_loss, 4),
              task_.epoch_summary(metrics, validating), "  ", duration(metrics.seconds), "  ",
              with_commas(std::llround(static_cast<double>(samples_) / metrics.seconds)),
              " images/s"));
  }

 private:
  static std::string bar(Index done, Index all) {
    constexpr Index kCells = 10;
    const Index filled = kCells * done / all;
    return text('[', std::string(filled, '#'), std::string(kCells - filled, '.'), ']');
  }

  void show_bar(const std::string& start, double images_a_second, Index images_left) {
    if (!terminal_ || quiet_) return;
    constexpr std::size_t kColumns = 79;  // a line that wraps cannot be overwritten
    write(text(start, "  ", with_commas(std::llround(images_a_second)), " images/s  ",
               duration(std::ceil(static_cast<double>(images_left) / images_a_second)), " left")
              .substr(0, kColumns));
    bar_showing_ = true;
  }

  void write(const std::string& content) {
    if (quiet_) return;
    if (std::exchange(bar_showing_, false)) std::fputs("\r\x1b[K", stdout);
    std::fputs(content.c_str(), stdout);
    std::fflush(stdout);
  }

  const Task& task_;
  bool quiet_;
  int epochs_;
  Index samples_;
  bool terminal_;
  bool bar_showing_ = false;
};

}  // namespace vit
