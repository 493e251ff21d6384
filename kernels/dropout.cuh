#pragma once

#include "kernels/vector.cuh"
#include "vit/core/dropout_mask.hpp"

namespace vit::cuda {

VIT_DEVICE SampleMask mask_of_sample(DropoutMask mask, Index sample) {
  if (mask.key_on_device != nullptr) mask.key = *mask.key_on_device;
  return mask.of_sample(sample);
}

/// The dropout of a tensor whose samples have `sample_size` elements each.
struct TensorMask {
  DropoutMask mask;
  Index sample_size;

  /// A vector is one sample; otherwise samples lie along the first dimension.
  static TensorMask of(const Tensor& x, const DropoutMask& mask) {
    return {mask, x.rank() < 2 ? x.size() : x.size() / x.dim(0)};
  }

  /// Of the V elements from `first` on.
  template <int V>
  VIT_DEVICE Floats<V> factors(Index first) const {
    const SampleMask sample = mask_of_sample(mask, first / sample_size);
    const auto element = static_cast<std::uint32_t>(first % sample_size);
    Floats<V> kept;
    VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) kept[i] = sample.factor(element + i);
    return kept;
  }

  template <int V>
  VIT_DEVICE Floats<V> apply(const Floats<V>& x, Index first) const {
    return mask.active() ? x * factors<V>(first) : x;
  }
};

}  // namespace vit::cuda
