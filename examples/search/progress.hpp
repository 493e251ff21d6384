#pragma once

#include <chrono>
#include <iostream>
#include <string>

#include <vit/core/format.hpp>
#include <vit/core/os.hpp>

namespace examples {

/// Shows long work on stderr: on a terminal in one line that is redrawn, elsewhere now and then.
class Progress {
 public:
  explicit Progress(std::string what) : what_(std::move(what)) {}
  ~Progress() { clear(); }

  void show(vit::Index done, vit::Index total) {
    const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
    if (done == 0 || seconds < shown_at_ + (terminal_ ? 0.2 : 10)) return;
    shown_at_ = seconds;
    clear();
    const std::string line =
        vit::text(what_, ": ", vit::with_commas(done), " of ", vit::with_commas(total), ", ",
                  vit::duration(seconds / done * (total - done)), " left");
    std::cerr << (terminal_ ? line : line + '\n');
    open_ = terminal_ ? line.size() : 0;
  }

  /// Makes way for other output.
  void clear() {
    if (open_ > 0) std::cerr << '\r' + std::string(open_, ' ') + '\r';
    open_ = 0;
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::string what_;
  bool terminal_ = vit::os::is_terminal(stderr);
  Clock::time_point start_ = Clock::now();
  double shown_at_ = 0;
  std::size_t open_ = 0;  // the length of the line on the terminal
};

}  // namespace examples
