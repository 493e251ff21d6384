#pragma once

#include <type_traits>

#include "kernels/dropout.cuh"
#include "kernels/reduce.cuh"
#include "vit/core/backend.hpp"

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

/// Between fp32 and bf16. A tensor that has the type, or is undefined, comes back as it is.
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

template <class T, int V>
struct Scale {
  T* y;
  const T* x;
  float factor;

  VIT_DEVICE void operator()(Index item) const {
    store(y + item * V, load<V>(x + item * V) * factor);
  }
};

inline Tensor scale(const Tensor& x, float factor) {
  Tensor y = x.empty_like();
  with_vectors(x, is_vectorizable(x.size(), x), [&]<class T, int V>() {
    for_each(x.size() / V, Scale<T, V>{elements<T>(y), elements<T>(x), factor});
  });
  return y;
}

inline void accumulate(const Tensor& total, const Tensor& x) {
  SideStreams::join_all();
  combine_into<false>(total, total, x);
}

template <class T, int V>
struct ScaleColumns {
  T* y;
  const T* x;
  const float* gain;
  Index width;

  VIT_DEVICE void operator()(Index item) const {
    store(y + item * V, load<V>(x + item * V) * load<V>(gain + item * V % width));
  }
};

inline Tensor scale_columns(const Tensor& x, const Tensor& gain) {
  Tensor y = x.empty_like();
  with_vectors(x, is_vectorizable(x.dim(-1), x, gain), [&]<class T, int V>() {
    for_each(x.size() / V,
             ScaleColumns<T, V>{elements<T>(y), elements<T>(x), elements(gain), x.dim(-1)});
  });
  return y;
}

inline Tensor scale_columns_backward(const Tensor& dy, const Tensor& x, const Tensor& gain,
                                     const Tensor& gain_gradient) {
  SideStreams::add_to(gain_gradient, [&] {
    sum_columns(gain_gradient, combine_into<true>(x.empty_like(), dy, x), x.dim(-1));
  });
  return scale_columns(dy, gain);
}

inline void add_elementwise_ops(Backend& ops) {
  using In = Backend::In;
  ops.dropout = dropout;
  ops.add = [](In a, In b) { return combine_into<false>(a.empty_like(), a, b); };
  ops.multiply = [](In a, In b) { return combine_into<true>(a.empty_like(), a, b); };
  ops.scale = scale;
  ops.accumulate = accumulate;
  ops.accumulate_sum = [](In total, In x, float factor) {
    reduce(Reduction::add, elements(total), x, x.size(), factor);
  };
  ops.convert = convert;
  ops.scale_columns = scale_columns;
  ops.scale_columns_backward = scale_columns_backward;
}

}  // namespace vit::cuda
