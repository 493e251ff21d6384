/// What a thread or a warp does with a few numbers. Arithmetic is fp32, whatever the tensors hold.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/launch.cuh"
#include "vit/core/dropout_mask.hpp"

namespace vit::cuda {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

template <int V>
struct Floats {
  float values[V];

  VIT_DEVICE float& operator[](int i) { return values[i]; }
  VIT_DEVICE float operator[](int i) const { return values[i]; }
};

/// V elements as they lie in memory. The alignment makes them one wide access.
template <class T, int V>
struct alignas(V * sizeof(T) < 16 ? V * sizeof(T) : 16) Stored {
  T values[V];
};

template <int V, class T>
VIT_DEVICE Floats<V> load(const T* from) {
  const auto stored = *reinterpret_cast<const Stored<T, V>*>(from);
  Floats<V> x;
  VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) x[i] = static_cast<float>(stored.values[i]);
  return x;
}

template <int V, class T>
VIT_DEVICE void store(T* to, const Floats<V>& x) {
  Stored<T, V> stored;
  VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) stored.values[i] = static_cast<T>(x[i]);
  *reinterpret_cast<Stored<T, V>*>(to) = stored;
}

template <int V>
VIT_DEVICE Floats<V> operator+(Floats<V> a, const Floats<V>& b) {
  VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) a[i] += b[i];
  return a;
}

template <int V>
VIT_DEVICE Floats<V> operator*(Floats<V> a, const Floats<V>& b) {
  VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) a[i] *= b[i];
  return a;
}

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

  /// `x`, the V elements from `first` on, with dropout.
  template <int V>
  VIT_DEVICE Floats<V> apply(Floats<V> x, Index first) const {
    if (!mask.active()) return x;
    const SampleMask sample = mask_of_sample(mask, first / sample_size);
    const auto element = static_cast<std::uint32_t>(first % sample_size);
    VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) x[i] *= sample.factor(element + i);
    return x;
  }
};

VIT_DEVICE int lane_index() { return thread_index() % kWarp; }
VIT_DEVICE int warp_index() { return thread_index() / kWarp; }

/// The sum over each run of `kLanes` lanes, in all of them.
template <int kLanes = kWarp>
VIT_DEVICE float sum_of_lanes(float x) {
  VIT_DEVICE_UNROLL for (int step = kLanes / 2; step > 0; step /= 2) x +=
      shuffle(x, lane_index() ^ step);
  return x;
}

template <int kLanes = kWarp>
VIT_DEVICE float max_of_lanes(float x) {
  VIT_DEVICE_UNROLL for (int step = kLanes / 2; step > 0; step /= 2) x =
      fmaxf(x, shuffle(x, lane_index() ^ step));
  return x;
}

}  // namespace vit::cuda
