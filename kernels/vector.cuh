/// What a thread does with a few numbers. Arithmetic is fp32, whatever the tensors hold.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/runtime/launch.cuh"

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

template <int V>
VIT_DEVICE Floats<V> operator*(Floats<V> a, float factor) {
  VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) a[i] *= factor;
  return a;
}

}  // namespace vit::cuda
