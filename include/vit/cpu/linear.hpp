#pragma once

#include <functional>

#include "vit/core/op_types.hpp"
#include "vit/cpu/elementwise.hpp"
#include "vit/cpu/product.hpp"

namespace vit::cpu {

/// y [M, out] = bias + x [M, in] · weightᵀ.
inline Product forward_product(const Tensor& y, const Tensor& x, const Tensor& weight,
                               const Tensor& bias) {
  return {.rows = count_rows(x),
          .columns = weight.dim(0),
          .depth = x.dim(-1),
          .a = as_matrix(x),
          .b = Matrix{weight.data(), x.dim(-1)}.transposed(),
          .c = as_matrix(y),
          .start = repeated_row(data_or_null(bias))};
}

inline Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  Tensor y = x.empty_like(x.shape().with(-1, weight.dim(0)));
  multiply(forward_product(y, x, weight, bias));
  return y;
}

inline Activated linear_gelu(const Tensor& x, const Tensor& weight, const Tensor& bias,
                             const DropoutMask& mask, bool keep_slope) {
  Activated out{x.empty_like(x.shape().with(-1, weight.dim(0)))};
  if (keep_slope) out.slope = out.y.empty_like();
  const Product product = forward_product(out.y, x, weight, bias);
  const Matrix y = product.c;
  const Matrix slope = as_matrix(out.slope);
  const Index rows_a_sample = rows_in_a_sample(x);

  multiply(product, [&](Range rows, Range columns) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      float* y_row = y.from(row, columns.begin).data;
      float* slope_row = slope.from(row, columns.begin).data;
      gelu_span(y_row, slope_row, y_row, columns.size());
      if (!mask.active()) continue;
      const RowMask dropout(mask, row, rows_a_sample, product.columns);
      for_each_vec(columns.size(), [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
        const Vec kept = dropout.at(columns.begin + i);
        store(y_row + i, load(y_row + i, lanes) * kept, lanes);
        if (keep_slope) store(slope_row + i, load(slope_row + i, lanes) * kept, lanes);
      });
    }
  });
  return out;
}

inline Tensor linear_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                              const AffineGradients& gradients, const InputGradient& input) {
  const Index rows = count_rows(x);
  const Index inputs = x.dim(-1);
  const Index outputs = dy.dim(-1);

  if (gradients.bias.defined())
    parallel_add_column_sums(gradients.bias.data(), as_matrix(dy), rows, outputs);
  if (gradients.weight.defined()) {
    const Matrix dw{gradients.weight.data(), inputs};  // += dyᵀ · x
    multiply({outputs, inputs, rows, as_matrix(dy).transposed(), as_matrix(x), dw, dw});
  }
  if (!input.wanted) return {};

  Tensor result = x.empty_like();
  const Matrix dx = as_matrix(result);  // = dy · weight
  const Matrix slope = as_matrix(input.slope);
  const auto through_activation = [&](Range tile_rows, Range columns) {
    for (Index row = tile_rows.begin; row < tile_rows.end; ++row) {
      float* dx_row = dx.row(row) + columns.begin;
      transform(dx_row, columns.size(), std::multiplies{}, dx_row, slope.row(row) + columns.begin);
    }
  };
  multiply({rows, inputs, outputs, as_matrix(dy), {weight.data(), inputs}, dx},
           input.slope.defined() ? Epilogue(through_activation) : Epilogue{});
  return result;
}

}  // namespace vit::cpu
