#pragma once

#include <iostream>

#include <vit/vit.hpp>

namespace examples {

/// On a terminal a bar; elsewhere a line for each large file.
class DownloadBar {
 public:
  explicit DownloadBar(std::string name) : name_(std::move(name)) {}
  ~DownloadBar() {
    if (shown_ >= 0 && terminal_) std::cerr << '\n';
  }
  DownloadBar(const DownloadBar&) = delete;
  DownloadBar& operator=(const DownloadBar&) = delete;

  void show(std::uint64_t done, std::uint64_t total) {
    if (total < 1'000'000) return;
    const auto percent = static_cast<int>(100 * std::min(done, total) / total);
    if (shown_ == percent || (shown_ >= 0 && !terminal_)) return;
    shown_ = percent;
    const std::string size = vit::text(total / 1'000'000, " MB");
    std::cerr << (terminal_
                      ? vit::text('\r', name_, " [", std::string(percent / 5, '#'),
                                  std::string(20 - percent / 5, '.'), "] ", percent, "% of ", size)
                      : vit::text("downloading ", name_, ", ", size, '\n'));
  }

 private:
  std::string name_;
  bool terminal_ = vit::os::is_terminal(stderr);
  int shown_ = -1;
};

}  // namespace examples
