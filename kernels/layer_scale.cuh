#pragma once

#include "kernels/elementwise.cuh"
#include "kernels/reduce.cuh"

namespace vit::cuda {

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
  Asides::add_to(gain_gradient, [&] {
    sum_columns(gain_gradient, combine_into<true>(x.empty_like(), dy, x), x.dim(-1));
  });
  return scale_columns(dy, gain);
}

}  // namespace vit::cuda
