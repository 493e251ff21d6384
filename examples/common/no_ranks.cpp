#include "ranks.hpp"

namespace examples {

void join_ranks() {
  vit::fail("--distributed: this program was built without MPI; install Open MPI and build again");
}

vit::Communicator& ranks() { return vit::Communicator::alone(); }

void leave_ranks(const char* error, vit::FunctionRef<void(const std::string&)> report) {
  if (error != nullptr) report(error);
}

}  // namespace examples
