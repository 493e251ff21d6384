/// The ops of a LoRA adapter: the weight that it makes, and its gradients.
#pragma once

#include "kernels/linear.cuh"

namespace vit::cuda {

/// A thread takes V columns of `kRows` rows, which share each load of A.
template <class T, int V>
struct MergeLora {
  static constexpr int kRows = 4;

  T* merged;
  const float* weight;
  const float* a;
  const float* b;
  float scale;
  Index outputs;
  Index inputs;
  Index rank;

  VIT_DEVICE void operator()(Index item) const {
    const Index first = item * V / inputs * kRows;
    const Index column = item * V % inputs;
    Floats<V> sums[kRows]{};
    for (Index k = 0; k < rank; ++k) {
      const Floats<V> of_a = load<V>(a + k * inputs + column);
      VIT_DEVICE_UNROLL for (int i = 0; i < kRows; ++i) {
        if (first + i < outputs) sums[i] = sums[i] + of_a * b[(first + i) * rank + k];
      }
    }
    VIT_DEVICE_UNROLL for (int i = 0; i < kRows; ++i) {
      const Index at = (first + i) * inputs + column;
      if (first + i < outputs) store(merged + at, load<V>(weight + at) + sums[i] * scale);
    }
  }
};

inline Tensor lora_merge(const Tensor& weight, const LowRank& update, DType dtype) {
  Tensor merged = Tensor::empty(weight.shape(), dtype, weight.device());
  const Index outputs = weight.dim(0);
  const Index inputs = update.a.dim(1);
  with_vectors(merged, is_vectorizable(inputs, merged, weight, update.a), [&]<class T, int V>() {
    for_each(ceil_div(outputs, MergeLora<T, V>::kRows) * inputs / V,
             MergeLora<T, V>{elements<T>(merged), elements(weight), elements(update.a),
                             elements(update.b), update.scale, outputs, inputs, update.a.dim(0)});
  });
  return merged;
}

/// As if A and B were two linear layers. The scale goes into the other one's values.
inline void lora_backward(const LowRankGradients& gradients, const Tensor& dy, const Tensor& x,
                          const LowRank& update, DType /*precision*/) {
  const Tensor a = scale(update.a, update.scale);
  const Tensor b = scale(update.b, update.scale);
  const Tensor d_narrow = linear_backward(dy, linear(x, a, {}), b, {.weight = gradients.b});
  linear_backward(d_narrow, x, a, {.weight = gradients.a, .input = {.wanted = false}});
}

inline void add_lora_ops(Backend& ops) {
  ops.lora_merge = lora_merge;
  ops.lora_backward = lora_backward;
}

}  // namespace vit::cuda
