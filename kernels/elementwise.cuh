#pragma once

#include <type_traits>

#include "kernels/vector.cuh"
#include "vit/core/op_types.hpp"

namespace vit::cuda {

template <class T, int V, bool kMultiply>
struct Combine {
  T* out;
  const T* a;
  const T* b;

  VIT_DEVICE void operator()(Index item) const {
    const Floats<V> left = load<V>(a + item * V);
    const Floats<V> right = load<V>(b + item * V);
    store(out + item * V, kMultiply ? left * right : left + right);
  }
};

/// out = a + b or a · b. `out` may be `a`.
template <bool kMultiply>
const Tensor& combine_into(const Tensor& out, const Tensor& a, const Tensor& b) {
  with_vectors(a, is_vectorizable(a.size(), a, b, out), [&]<class T, int V>() {
    for_each(a.size() / V,
             Combine<T, V, kMultiply>{elements<T>(out), elements<T>(a), elements<T>(b)});
  });
  return out;
}

/// y = dropout(gelu(x + bias)), and its derivative. `bias` and `slope` may be null, and `y` may be
/// `x`.
template <class T, int V>
struct BiasGelu {
  T* y;
  T* slope;
  const T* x;
  const float* bias;
  Index width;
  TensorMask dropout;

  VIT_DEVICE void operator()(Index item) const {
    constexpr float kInverseSqrt2 = 1 / std::numbers::sqrt2_v<float>;
    constexpr float kDensityAtZero = std::numbers::inv_sqrtpi_v<float> * kInverseSqrt2;
    const Index at = item * V;
    Floats<V> z = load<V>(x + at);
    if (bias != nullptr) z = z + load<V>(bias + at % width);
    Floats<V> value;
    Floats<V> derivative;
    Floats<V> ones;
    VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) {
      const float cdf = 0.5F + 0.5F * erff(z[i] * kInverseSqrt2);
      value[i] = z[i] * cdf;
      derivative[i] = cdf + z[i] * kDensityAtZero * fast_exp2(z[i] * z[i] * (-0.5F * kLog2E));
      ones[i] = 1;
    }
    const Floats<V> kept = dropout.apply(ones, at);
    store(y + at, value * kept);
    if (slope != nullptr) store(slope + at, derivative * kept);
  }
};

inline Activated bias_gelu(const Tensor& y, const Tensor& x, const Tensor& bias,
                           const DropoutMask& mask, bool keep_slope) {
  Activated out{y, keep_slope ? x.empty_like() : Tensor{}};
  with_vectors(x, is_vectorizable(x.dim(-1), x, bias), [&]<class T, int V>() {
    for_each(x.size() / V, BiasGelu<T, V>{elements<T>(y), elements<T>(out.slope), elements<T>(x),
                                          elements(bias), x.dim(-1), TensorMask::of(x, mask)});
  });
  return out;
}

/// y = dropout(x), in another type if `To` is one.
template <class To, class From, int V>
struct Copy {
  To* y;
  const From* x;
  TensorMask dropout{};

  VIT_DEVICE void operator()(Index item) const {
    store(y + item * V, dropout.apply(load<V>(x + item * V), item * V));
  }
};

inline Tensor dropout(const Tensor& x, const DropoutMask& mask) {
  Tensor y = x.empty_like();
  with_vectors(x, is_vectorizable(x.dim(-1), x), [&]<class T, int V>() {
    for_each(x.size() / V, Copy<T, T, V>{elements<T>(y), elements<T>(x), TensorMask::of(x, mask)});
  });
  return y;
}

/// Between fp32 and bf16. A tensor that has the type already, or is undefined, is returned as it
/// is.
inline Tensor convert(const Tensor& x, DType dtype) {
  if (!x.defined() || x.dtype() == dtype) return x;
  require(x.dtype() != DType::f16 && dtype != DType::f16, "cuda: fp16 is converted on the CPU");
  Tensor y = Tensor::empty(x.shape(), dtype, x.device());
  with_vectors(x, is_vectorizable(x.size(), x), [&]<class From, int V>() {
    using To = std::conditional_t<std::is_same_v<From, float>, Bf16, float>;
    for_each(x.size() / V, Copy<To, From, V>{elements<To>(y), elements<From>(x)});
  });
  return y;
}

}  // namespace vit::cuda
