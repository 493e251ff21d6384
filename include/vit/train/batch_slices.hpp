#pragma once

#include <algorithm>

#include "vit/nn/layer.hpp"

namespace vit {

/// Into how many slices to cut a batch, for one thread each to take through the whole model.
/// A small model's ops are over in microseconds, too soon to share; a slice needs no hand-over
/// until the update, and its activations stay in one core's cache. 1 leaves threading to the ops.
inline int batch_slices(const Layer& model, Index batch_size) {
  constexpr Index kLeastSamples = 4;
  constexpr Index kSmallModel = 1 << 20;        // parameters
  constexpr Index kMostGradients = 16'000'000;  // floats, of all slices together
  if (!model.keeps_samples_apart() || !model.device().is_host()) return 1;

  const Index parameters = count_parameters(model.parameters()).total;
  const Index slices = std::clamp<Index>(batch_size / kLeastSamples, 1, num_threads());
  const bool uses_all_threads = slices == num_threads() && slices * parameters <= kMostGradients;
  return parameters <= kSmallModel || uses_all_threads ? static_cast<int>(slices) : 1;
}

}  // namespace vit
