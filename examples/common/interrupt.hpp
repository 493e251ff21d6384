#pragma once

#include <atomic>
#include <csignal>

namespace examples {

/// While it lives, the first Ctrl-C or SIGTERM raises a flag, so that work can end cleanly.
/// A second one ends the process at once.
class InterruptFlag {
 public:
  InterruptFlag() {
    handle_with([](int received) {
      flag = true;
      std::signal(received, SIG_DFL);
    });
  }
  ~InterruptFlag() { handle_with(SIG_DFL); }
  InterruptFlag(const InterruptFlag&) = delete;
  InterruptFlag& operator=(const InterruptFlag&) = delete;

  const std::atomic<bool>& raised() const { return flag; }

  static constexpr int kExitStatus = 128 + SIGINT;

 private:
  static void handle_with(void (*handler)(int)) {
    for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, handler);
  }

  static inline std::atomic<bool> flag = false;
};

}  // namespace examples
