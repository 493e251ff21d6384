#include "ranks.hpp"

#include <iostream>
#include <optional>
#include <sstream>

#include <vit/mpi.hpp>

namespace examples {
namespace {

std::optional<vit::Mpi> mpi;

}  // namespace

void join_ranks() {
  if (mpi.emplace().rank() == 0) return;
  static auto& unheard = *new std::stringbuf;  // it must outlive the streams
  std::cout.rdbuf(&unheard);
  std::clog.rdbuf(&unheard);
}

vit::Communicator& ranks() { return mpi ? *mpi : vit::Communicator::alone(); }

void leave_ranks(const char* error, vit::FunctionRef<void(const std::string&)> report) {
  if (error != nullptr) {
    const std::string own = mpi ? mpi->error_to_report(error) : error;
    if (!own.empty()) report(own);
  }
  mpi.reset();
}

}  // namespace examples
