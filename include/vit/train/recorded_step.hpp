#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <string>

#include "vit/core/communicator.hpp"
#include "vit/data/loader.hpp"

namespace vit {

/// Runs updates of one shape on a GPU, where launching a small model's kernels one by one takes
/// longer than running them. The first runs as usual, the second is recorded, and the rest replay
/// it. All that differs between them is copied to fixed places on the device first.
class RecordedStep {
 public:
  using Work = FunctionRef<void(const Batch& batch, const RandomKey* dropout)>;

  RecordedStep(Device device, Communicator& ranks)
      : device_(device), ranks_(ranks), key_(Tensor::empty({2}, DType::i32, device)) {}

  void run(const Batch& batch, RandomKey dropout, Work work) {
    if (!batch_.images.defined()) {
      batch_ = {Tensor::empty(batch.images.shape(), DType::f32, device_),
                Tensor::empty(batch.labels.shape(), batch.labels.dtype(), device_)};
    }
    batch_.images.copy_from(batch.images);
    batch_.labels.copy_from(batch.labels);
    auto halves = std::bit_cast<std::array<std::int32_t, 2>>(dropout);
    key_.copy_from(Tensor::wrap(halves.data(), {2}));

    const auto on_the_device = [&] { work(batch_, static_cast<const RandomKey*>(key_.raw())); };
    if (++runs_ == 2 && obstacle_.empty()) try_to_record(on_the_device);
    graph_ != nullptr ? graph_->replay() : on_the_device();
  }

  /// Why the step could not be recorded, if it could not.
  const std::string& obstacle() const { return obstacle_; }

  void forget() {
    graph_.reset();
    runs_ = 0;
  }

 private:
  void try_to_record(FunctionRef<void()> work) {
    device_.release_cached_memory();  // the graph needs as much again
    try {
      graph_ = device_.driver().record(work);
    } catch (const Error& error) {
      // A layer that works on the host, or too little memory. Any other fault comes again
      // unrecorded.
      obstacle_ = error.what();
    }
    // NCCL wants all ranks to replay, or none.
    const std::vector<std::string> obstacles = ranks_.gather(obstacle_);
    obstacle_ = *std::max_element(obstacles.begin(), obstacles.end());
    if (!obstacle_.empty()) graph_.reset();
  }

  Device device_;
  Communicator& ranks_;
  Batch batch_;
  Tensor key_;
  Index runs_ = 0;
  std::string obstacle_;
  std::unique_ptr<Graph> graph_;
};

}  // namespace vit
