/// A row-major [rows, columns] is a column-major [columns, rows], so each GEMM here is written
/// transposed: yᵀ = weight · xᵀ.
#pragma once

#include "kernels/elementwise.cuh"
#include "kernels/gemm/fused_activation.cuh"
#include "kernels/reduce.cuh"
#include "kernels/runtime/cublaslt.cuh"

namespace vit::cuda {

template <class T>
struct AddBias {
  T* y;
  const T* bias;
  Index width;

  VIT_DEVICE void operator()(Index i) const {
    store(y + i, load<1>(y + i) + load<1>(bias + i % width));
  }
};

/// The copy that `prepare` or the optimizer made, or else one converted now.
inline Tensor weight_in(DType dtype, const Weight& weight) {
  const bool is_prepared = weight.prepared != nullptr && weight.prepared->dtype() == dtype;
  return is_prepared ? weight.prepared->slice(weight.rows.begin, weight.rows.end)
                     : convert(weight.values, dtype);
}

/// `bias` may be undefined, or have the type of `x` already.
inline Tensor linear(const Tensor& x, const Weight& weight, const Tensor& bias) {
  const Index inputs = x.dim(-1);
  const Index outputs = weight.values.dim(0);
  Tensor y = x.empty_like(x.shape().with(-1, outputs));
  const Tensor typed_weight = weight_in(x.dtype(), weight);
  BlasGemm gemm{.a = {typed_weight, inputs, true}, .b = {x, inputs}, .c = {y, outputs}};
  Tensor typed_bias = convert(bias, x.dtype());
  if (!is_vectorizable(0, typed_bias)) typed_bias = typed_bias.clone();  // which aligns it
  gemm.bias = typed_bias;
  if (bias.defined() && Blas::instance().try_multiply(gemm)) return y;

  gemm.bias = {};  // odd sizes may have no algorithm with the bias epilogue
  Blas::instance().multiply(gemm);
  if (bias.defined()) {
    with_type(y, [&]<class T>() {
      for_each(y.size(), AddBias<T>{elements<T>(y), elements<T>(typed_bias), outputs});
    });
  }
  return y;
}

inline Activated linear_activation(const Tensor& x, const Weight& weight, const Tensor& bias,
                                   const Epilogue& epilogue, bool keep_derivative) {
  const Tensor typed_weight = weight_in(x.dtype(), weight);
  if (can_fuse(x, typed_weight, bias))
    return fused_linear_activation(x, typed_weight, bias, epilogue, keep_derivative);
  const Tensor y = linear(x, typed_weight, {});
  return bias_activation(y, y, bias, epilogue, keep_derivative);
}

inline Tensor linear_backward(const Tensor& dy, const Tensor& x, const Weight& weight,
                              const LinearGradients& gradients) {
  const InputGradient& input = gradients.input;
  const Index inputs = x.dim(-1);
  const Index outputs = dy.dim(-1);
  // Not the BGRADB epilogue: it overwrites the gradient instead of adding to it, and is slower.
  add_column_sums(gradients.bias, dy);
  Blas::instance().add_to_gradient({.a = {x, inputs},
                                    .b = {dy, outputs, true},
                                    .c = {gradients.weight, inputs},
                                    .accumulate = true});
  if (!input.wanted) return {};

  const Tensor typed_weight = weight_in(x.dtype(), weight);
  if (input.derivative.defined() && can_fuse(dy, typed_weight, input.derivative))
    return fused_activation_backward(dy, typed_weight, input);
  Tensor dx = x.empty_like();
  Blas::instance().multiply({.a = {typed_weight, inputs}, .b = {dy, outputs}, .c = {dx, inputs}});
  if (input.bias.defined()) {
    sum_columns(input.bias, dx, inputs, input.derivative);
  } else if (input.derivative.defined()) {
    combine_into<true>(dx, dx, input.derivative);
  }
  return dx;
}

inline void add_linear_ops(Backend& ops) {
  ops.prepare_weight = convert;
  ops.linear_as = [](const Tensor& x, const Weight& weight, const Tensor& bias, DType /*y_type*/) {
    return linear(x, weight, bias);  // operands and activations have one type here
  };
  ops.linear_activation = linear_activation;
  ops.linear_backward = linear_backward;
}

}  // namespace vit::cuda
