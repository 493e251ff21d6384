#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

#include "vit/core/tensor.hpp"

namespace vit {

/// Inference of small batches on a GPU, where launching the kernels one by one takes longer than
/// running them. A shape that keeps coming is recorded as a graph, and replayed from then on.
class RecordedInference {
 public:
  /// `infer(x)`. The graphs hold the parameters' addresses, so a new `placement` drops them.
  Tensor run(const Tensor& x, std::uint64_t placement, FunctionRef<Tensor(const Tensor&)> infer) {
    Driver& driver = x.device().driver();
    if (driver.is_recording() || driver.stand_in != nullptr) return infer(x);
    const std::lock_guard lock(mutex_);
    if (std::exchange(placement_, placement) != placement) recordings_.clear();
    Recording* recording = find(x);
    if (recording != nullptr && ++recording->calls == kCallsToRecord) record(*recording, x, infer);
    if (recording == nullptr || recording->graph == nullptr) return infer(x);
    recording->input.copy_from(x);
    recording->graph->replay();
    return recording->output.clone();
  }

  void forget() {
    const std::lock_guard lock(mutex_);
    recordings_.clear();
  }

 private:
  static constexpr std::size_t kMostShapes = 8;
  static constexpr Index kCallsToRecord = 3;

  struct Recording {
    Shape shape;
    DType dtype;
    Index calls = 0;
    std::unique_ptr<Graph> graph{};
    Tensor input{};
    Tensor output{};  // in the graph's memory, so it must go first
  };

  /// A graph needs memory of its own. Without that the shape goes on unrecorded, and any other
  /// fault comes again there.
  static void record(Recording& recording, const Tensor& x,
                     FunctionRef<Tensor(const Tensor&)> infer) {
    try {
      recording.input = x.empty_like();
      recording.graph =
          x.device().driver().record([&] { recording.output = infer(recording.input); });
    } catch (const Error&) {
      recording.input = recording.output = {};
    }
  }

  Recording* find(const Tensor& x) {
    for (Recording& recording : recordings_) {
      if (recording.shape == x.shape() && recording.dtype == x.dtype()) return &recording;
    }
    if (recordings_.size() == kMostShapes) {  // one that came once or twice gives up its place
      const auto rare =
          std::find_if(recordings_.begin(), recordings_.end(),
                       [](const Recording& other) { return other.calls < kCallsToRecord; });
      if (rare == recordings_.end()) return nullptr;
      recordings_.erase(rare);
    }
    return &recordings_.emplace_back(Recording{x.shape(), x.dtype()});
  }

  std::mutex mutex_;
  std::uint64_t placement_ = 0;
  std::list<Recording> recordings_;
};

}  // namespace vit
