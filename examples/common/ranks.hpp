/// `--distributed`, for a program that may have been built without MPI.
#pragma once

#include <string>

#include <vit/core/communicator.hpp>
#include <vit/core/function_ref.hpp>

namespace examples {

/// Starts MPI. From then on `std::cout` and `std::clog` show only what rank 0 writes.
void join_ranks();

/// This process alone, until `join_ranks`.
vit::Communicator& ranks();

/// Ends MPI, if it was started. If there is an error, `report` gets what this rank should print.
void leave_ranks(const char* error, vit::FunctionRef<void(const std::string&)> report);

/// For a download: rank 0 fetches, and the others then find the files if they share its disk.
inline void rank_0_first(vit::FunctionRef<void()> work) {
  if (ranks().rank() == 0) work();
  ranks().wait_for_all();
  if (ranks().rank() != 0) work();
}

}  // namespace examples
