#pragma once

#include <cmath>
#include <cstdio>
#include <iomanip>
#include <string>
#include <utility>

#include "vit/core/format.hpp"
#include "vit/core/os.hpp"
#include "vit/train/metrics.hpp"

namespace vit {

/// Shows a run on standard output: a line an epoch and, on a terminal, a bar while it trains.
class Progress {
 public:
  /// mpirun makes even a log file look like a terminal, so a rank gets no bar.
  Progress(bool quiet, bool is_rank, int epochs, Index samples)
      : quiet_(quiet),
        epochs_(epochs),
        samples_(samples),
        terminal_(!is_rank && os::is_terminal(stdout)) {}
  ~Progress() { write(""); }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void line(const std::string& content) { write(content + '\n'); }

  /// `so_far` has the averages of the `done` samples of this epoch.
  void during_epoch(const EpochMetrics& so_far, Index done) {
    if (!terminal_ || quiet_) return;
    constexpr Index kCells = 12;  // the line must fit 80 columns, or it cannot be overwritten
    const Index filled = kCells * done / samples_;
    const double speed = static_cast<double>(done) / so_far.seconds;
    const Index left = (epochs_ - so_far.epoch + 1) * samples_ - done;
    write(text(so_far.epoch, '/', epochs_, " [", std::string(filled, '#'),
               std::string(kCells - filled, '.'), "] loss ", decimals(so_far.train_loss, 3),
               "  acc ", percent(so_far.train_accuracy, 1), "  ", with_commas(std::llround(speed)),
               " images/s  ", duration(std::ceil(static_cast<double>(left) / speed)), " left"));
    bar_showing_ = true;
  }

  void after_epoch(const EpochMetrics& metrics, bool validating) {
    line(text(
        "epoch ", std::setw(static_cast<int>(text(epochs_).size())), metrics.epoch, '/', epochs_,
        "  loss ", decimals(metrics.train_loss, 4), "  train ", percent(metrics.train_accuracy),
        metrics.test_accuracy
            ? (validating ? "  val " : "  test ") + percent(*metrics.test_accuracy)
            : "",
        validating ? "  balanced " + percent(metrics.test_balanced_accuracy.value_or(0)) : "", "  ",
        duration(metrics.seconds), "  ",
        with_commas(std::llround(static_cast<double>(samples_) / metrics.seconds)), " images/s"));
  }

 private:
  void write(const std::string& content) {
    if (quiet_) return;
    if (std::exchange(bar_showing_, false)) std::fputs("\r\x1b[K", stdout);
    std::fputs(content.c_str(), stdout);
    std::fflush(stdout);
  }

  bool quiet_;
  int epochs_;
  Index samples_;
  bool terminal_;
  bool bar_showing_ = false;
};

}  // namespace vit
