#pragma once

#include <iostream>
#include <string>

#include <vit/core/error.hpp>

namespace examples {

/// Failures that do not stop a program, such as an unreadable image. They set its exit status.
class Problems {
 public:
  explicit Problems(const char* program) : program_(program) {}

  void report(const std::string& problem) {
    std::cout.flush();
    std::cerr << vit::text(program_, ": ", vit::printable(problem), '\n');
    any_ = true;
  }

  int exit_status() const { return any_ ? 1 : 0; }

 private:
  const char* program_;
  bool any_ = false;
};

}  // namespace examples
