#pragma once

#include <algorithm>

#include "vit/data/loader.hpp"
#include "vit/nn/layer.hpp"

namespace vit {

inline bool can_be_sliced(const Layer& model) {
  return model.keeps_samples_apart() && model.device().is_host();
}

/// Into how many slices to cut a batch, for one thread each to take through the whole model.
/// A small model's ops are over in microseconds, too soon to share; a slice needs no hand-over
/// until the update, and its activations stay in one core's cache. 1 leaves threading to the ops.
inline int batch_slices(const Layer& model, Index batch_size) {
  constexpr Index kLeastSamples = 4;
  constexpr Index kSmallModel = 1 << 20;        // parameters
  constexpr Index kMostGradients = 16'000'000;  // floats, of all slices together
  if (!can_be_sliced(model)) return 1;

  const Index parameters = count_parameters(model.parameters()).total;
  const Index slices = std::clamp<Index>(batch_size / kLeastSamples, 1, num_threads());
  const bool uses_all_threads = slices == num_threads() && slices * parameters <= kMostGradients;
  return parameters <= kSmallModel || uses_all_threads ? static_cast<int>(slices) : 1;
}

/// How many samples of a slice go through forward and backward at a time: few enough that the tape
/// stays in cache, or at least small, but enough to pay for reading the weights.
inline Index samples_a_pass(const Layer& model, const Dataset& data, Index batch_size, int slices) {
  constexpr Index kCachedBytes = 3 << 20;
  const Index slice = ceil_div(batch_size, slices);
  if (!can_be_sliced(model)) return slice;

  const Index first = 0;
  Tape tape({.key = RandomKey{}});
  model.forward(load_batch(data, {&first, 1}).images, tape);
  const auto sample_bytes = static_cast<Index>(tape.bytes());
  const Index parameters = count_parameters(model.parameters()).total;
  const bool ops_share_threads = slices == 1 && num_threads() > 1;
  const Index budget = ops_share_threads
                           ? std::max(6 * parameters, 2 * sample_bytes * num_threads())
                           : 16 * parameters;
  const Index passes =
      std::clamp<Index>(ceil_div(slice * sample_bytes, std::max(budget, kCachedBytes)), 1, slice);
  return ceil_div(slice, passes);
}

}  // namespace vit
