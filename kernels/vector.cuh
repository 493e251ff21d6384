/// What a thread or a warp does with a few numbers. Arithmetic is fp32, whatever the tensors hold.
#pragma once

#include <algorithm>
#include <bit>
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

  VIT_DEVICE float total() const {
    float sum = values[0];
    VIT_DEVICE_UNROLL for (int i = 1; i < V; ++i) sum += values[i];
    return sum;
  }
};

VIT_DEVICE std::uint32_t rounded_pair(float low, float high) {
  const __nv_bfloat162_raw rounded = __floats2bfloat162_rn(low, high);
  return rounded.x | std::uint32_t{rounded.y} << 16;
}

/// V elements as they lie in memory. The alignment makes them one wide access.
template <class T, int V>
struct alignas(V * sizeof(T) < 16 ? V * sizeof(T) : 16) Stored {
  T values[V];

  static VIT_DEVICE Stored of(const Floats<V>& x) {
    Stored stored;
    VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) stored.values[i] = static_cast<T>(x[i]);
    return stored;
  }
  VIT_DEVICE Floats<V> floats() const {
    Floats<V> x;
    VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) x[i] = static_cast<float>(values[i]);
    return x;
  }
};

/// Two to a register, which one instruction rounds.
template <int V>
requires(V > 1) struct alignas(2 * V) Stored<Bf16, V> {
  std::uint32_t pairs[V / 2];

  static VIT_DEVICE Stored of(const Floats<V>& x) {
    Stored stored;
    VIT_DEVICE_UNROLL for (int i = 0; i < V / 2; ++i) stored.pairs[i] =
        rounded_pair(x[2 * i], x[2 * i + 1]);
    return stored;
  }
  VIT_DEVICE Floats<V> floats() const {
    Floats<V> x;
    VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) x[i] =
        std::bit_cast<float>(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000U);
    return x;
  }
};

template <int V, class T>
VIT_DEVICE Stored<T, V> load_stored(const T* from) {
  return *reinterpret_cast<const Stored<T, V>*>(from);
}

template <int V, class T>
VIT_DEVICE Floats<V> load(const T* from) {
  return load_stored<V>(from).floats();
}

template <int V, class T>
VIT_DEVICE void store(T* to, const Stored<T, V>& x) {
  *reinterpret_cast<Stored<T, V>*>(to) = x;
}

template <int V, class T>
VIT_DEVICE void store(T* to, const Floats<V>& x) {
  store(to, Stored<T, V>::of(x));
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

/// Divides numbers below 2^31 with one product. A card takes some twenty instructions otherwise.
struct Divisor {
  std::uint32_t divisor;
  std::uint32_t multiplier;
  int shift;

  static Divisor of(Index divisor) {
    const auto shift = static_cast<int>(std::bit_width(static_cast<std::uint32_t>(divisor - 1)));
    const Index multiplier = (((Index{1} << shift) - divisor) << 32) / divisor + 1;
    return {static_cast<std::uint32_t>(divisor), static_cast<std::uint32_t>(multiplier), shift};
  }

  struct Result {
    int quotient;
    int remainder;
  };

  VIT_DEVICE Result divide(std::uint32_t n) const {
    const auto high = static_cast<std::uint32_t>(std::uint64_t{n} * multiplier >> 32);
    const std::uint32_t quotient = (high + n) >> shift;
    return {static_cast<int>(quotient), static_cast<int>(n - quotient * divisor)};
  }
};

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

VIT_DEVICE int lane_index() { return thread_index() % kWarp; }
VIT_DEVICE int warp_index() { return thread_index() / kWarp; }

/// The same, in a way that lets the compiler see that all lanes have one value.
VIT_DEVICE int uniform_warp_index() {
  return std::bit_cast<int>(shuffle(std::bit_cast<float>(warp_index()), 0));
}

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
