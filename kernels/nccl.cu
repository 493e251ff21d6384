// vit::nccl: sums over the ranks' cards. Linking it makes them known to `vit::Mpi`.

#include <cstdlib>

#include <nccl.h>

#include "kernels/launch.cuh"
#include "vit/core/communicator.hpp"

namespace vit::cuda {
namespace {

/// The sums run on a stream of their own, beside backward. In a graph that is one more branch.
class NcclSummation final : public Summation {
 public:
  explicit NcclSummation(Communicator& ranks) {
    // Registering a graph's buffers waits for all ranks, even one whose recording has failed.
    setenv("NCCL_GRAPH_REGISTER", "0", 0);
    ncclUniqueId id{};
    if (ranks.rank() == 0) expect_success(ncclGetUniqueId(&id), "start");
    ranks.broadcast(std::as_writable_bytes(std::span(&id, 1)));
    expect_success(ncclCommInitRank(&cards_, ranks.size(), id, ranks.rank()),
                   "connect the ranks, each of which needs a card of its own");
  }
  ~NcclSummation() override { ncclCommAbort(cards_); }  // which waits for no other rank

  void start(const Tensor& x) override {
    float* values = elements(x);
    make_wait(stream_.get(), stream(), event_.get());
    expect_success(
        ncclAllReduce(values, values, x.size(), ncclFloat, ncclSum, cards_, stream_.get()),
        "add up the gradients");
  }

  void finish() override { make_wait(stream(), stream_.get(), event_.get()); }

 private:
  static void expect_success(ncclResult_t result, const char* action) {
    if (result == ncclSuccess) return;
    fail("NCCL cannot ", action, ": ", ncclGetErrorString(result), "; ", ncclGetLastError(nullptr));
  }

  const Card& card_ = card();  // first, so that the rest is made on this rank's card
  OwnStream stream_ = own_stream();
  OwnEvent event_ = own_event();
  ncclComm_t cards_ = nullptr;
};

std::unique_ptr<Summation> make_summation(Communicator& ranks) {
  return std::make_unique<NcclSummation>(ranks);
}

[[maybe_unused]] const bool is_registered =
    Communicator::device_summations().emplace("cuda", make_summation).second;

}  // namespace
}  // namespace vit::cuda
