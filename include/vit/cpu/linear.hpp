#pragma once

#include <functional>

#include "vit/core/backend.hpp"
#include "vit/cpu/activation.hpp"
#include "vit/cpu/gemm/low_precision.hpp"

namespace vit::cpu {

namespace detail {

/// y [M, out] = bias + x [M, in] · weightᵀ.
inline void forward_gemm(const Tensor& y, const Tensor& x, const Weight& weight, const Tensor& bias,
                         TileEpilogue epilogue = {}) {
  MixedGemm p{.rows = count_rows(x),
              .columns = y.dim(-1),
              .k_size = x.dim(-1),
              .a = AnyMatrix::of(x),
              .c = AnyMatrix::of(y),
              .start = repeated_row(data_or_null(bias))};
  Tensor for_this_call;
  if (weight.prepared != nullptr) {
    p.prepared = weight.prepared.get();
    p.first_output = weight.rows.begin;
  } else if (weight.precision == DType::i8) {
    p.prepared = &(for_this_call = prepare_weight(weight.values, DType::i8));
  } else {
    p.b = AnyMatrix::of(weight.values, p.k_size).transposed();
  }
  multiply(weight.precision, p, epilogue);
}

}  // namespace detail

inline Tensor linear(const Tensor& x, const Weight& weight, const Tensor& bias, DType y_type) {
  Tensor y = Tensor::empty(x.shape().with(-1, weight.rows.size()), y_type);
  detail::forward_gemm(y, x, weight, bias);
  return y;
}

inline Activated linear_activation(const Tensor& x, const Weight& weight, const Tensor& bias,
                                   const Epilogue& epilogue, bool keep_derivative) {
  Activated out{x.empty_like(x.shape().with(-1, weight.rows.size()))};
  if (keep_derivative) out.derivative = out.y.empty_like();
  const Index rows_a_sample = rows_in_a_sample(x);
  const bool rough = epilogue.inference && !keep_derivative &&
                     (x.dtype() == DType::bf16 || weight.precision == DType::i8);

  with_type(x.dtype(), [&]<class T>() {
    const MatrixOf<T> y = as_matrix<T>(out.y);
    const MatrixOf<T> derivative = as_matrix<T>(out.derivative);
    detail::forward_gemm(out.y, x, weight, bias, [&](Matrix sums, Range rows, Range columns) {
      const MatrixOf<T> own_y = y.from(rows.begin, columns.begin);
      const MatrixOf<T> own_derivative = derivative.from(rows.begin, columns.begin);
      activate_rows(epilogue.activation, rough, own_y, own_derivative, sums, rows.size(),
                    columns.size());
      for (Index row = 0; epilogue.dropout.active() && row < rows.size(); ++row) {
        const RowMask dropout(epilogue.dropout, rows.begin + row, rows_a_sample, y.row_stride);
        T* y_row = own_y.row(row);
        T* derivative_row = own_derivative.from(row, 0).data;
        for_each_vec(columns.size(), [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
          const Vec kept = dropout.at(columns.begin + i);
          store(y_row + i, load(y_row + i, lanes) * kept, lanes);
          if (keep_derivative)
            store(derivative_row + i, load(derivative_row + i, lanes) * kept, lanes);
        });
      }
    });
  });
  return out;
}

namespace detail {

/// The operands of a linear layer's backward. Those that are not wanted are null.
struct LinearBackward {
  DType precision;
  Index inputs;
  Index outputs;
  AnyMatrix dy;
  AnyMatrix x;
  AnyMatrix weight;
  AnyMatrix derivative;
  AnyMatrix dx;

  /// For these rows: dw += dyᵀ · x, db += the sum of dy, dx = dy · weight,
  /// and dx_sum += the sum of dx.
  void run(Range rows, float* dw, float* db, float* dx_sum) const {
    const AnyMatrix own_dy = dy.from_row(rows.begin);
    const AnyMatrix own_dx = dx.from_row(rows.begin);
    add_sums(db, own_dy, rows.size(), outputs);
    if (dw != nullptr) {
      multiply(precision, {outputs,
                           inputs,
                           rows.size(),
                           own_dy.transposed(),
                           x.from_row(rows.begin),
                           {dw, DType::f32, inputs},
                           {dw, inputs}});
    }
    if (dx.data == nullptr) return;

    const auto through_activation = [&](Matrix sums, Range tile, Range columns) {
      with_type(dx.dtype, [&]<class T>() {
        const MatrixOf<T> to = own_dx.as<T>().from(tile.begin, columns.begin);
        const MatrixOf<T> factors = derivative.as<T>().from(rows.begin + tile.begin, columns.begin);
        for (Index row = 0; row < tile.size(); ++row)
          transform(to.row(row), columns.size(), std::multiplies{}, sums.row(row),
                    factors.row(row));
      });
    };
    multiply(precision, {rows.size(), inputs, outputs, own_dy, weight, own_dx},
             derivative.data != nullptr ? TileEpilogue(through_activation) : TileEpilogue{});
    add_sums(dx_sum, own_dx, rows.size(), inputs);
  }

  static void add_sums(float* total, AnyMatrix from, Index rows, Index columns) {
    if (total == nullptr) return;
    with_type(from.dtype,
              [&]<class T>() { parallel_add_column_sums(total, from.as<T>(), rows, columns); });
  }
};

}  // namespace detail

inline Tensor linear_backward(const Tensor& dy, const Tensor& x, const Weight& weight,
                              const LinearGradients& gradients) {
  const InputGradient& input = gradients.input;
  const Range rows{0, count_rows(x)};
  const Index inputs = x.dim(-1);
  const Index outputs = dy.dim(-1);
  Tensor dx = input.wanted ? x.empty_like() : Tensor{};
  const detail::LinearBackward op{weight.precision,
                                  inputs,
                                  outputs,
                                  AnyMatrix::of(dy),
                                  AnyMatrix::of(x),
                                  AnyMatrix::of(weight.values, inputs),
                                  AnyMatrix::of(input.derivative),
                                  AnyMatrix::of(dx)};
  float* dw = data_or_null(gradients.weight);
  float* db = data_or_null(gradients.bias);
  float* dx_sum = data_or_null(input.bias);

  const int parts = parallel_parts(rows.size(), 2 * inputs * outputs);
  const bool weight_is_small = 2 * parts * weight.values.size() < x.size() + dy.size();
  if (parts == 1 || !weight_is_small) {
    op.run(rows, dw, db, dx_sum);
    return dx;
  }

  // Each thread stays with the rows that are in its cache, and sums them into gradients of its own.
  const Index bias_at = round_up(weight.values.size(), kFloatsALine);
  const Index dx_sum_at = bias_at + round_up(outputs, kFloatsALine);
  const Tensor partial_sums =
      Tensor::empty({parts - 1, dx_sum_at + round_up(inputs, kFloatsALine)});
  const Matrix partial = as_matrix(partial_sums);
  run_parts(parts, [&](int part) {
    if (part == 0) return op.run(rows.piece(0, parts), dw, db, dx_sum);
    float* own = partial.row(part - 1);
    std::fill_n(own, partial.row_stride, 0.0F);
    op.run(rows.piece(part, parts), dw != nullptr ? own : nullptr,
           db != nullptr ? own + bias_at : nullptr, dx_sum != nullptr ? own + dx_sum_at : nullptr);
  });
  if (dw != nullptr) parallel_add_column_sums(dw, partial, parts - 1, weight.values.size());
  if (db != nullptr) add_column_sums(db, partial.from(0, bias_at), parts - 1, outputs);
  if (dx_sum != nullptr) add_column_sums(dx_sum, partial.from(0, dx_sum_at), parts - 1, inputs);
  return dx;
}

inline void add_linear_ops(Backend& ops) {
  ops.prepare_weight = prepare_weight;
  ops.prepare_quantized = prepare_quantized;
  ops.quantize_weight = quantize_weight;
  ops.restore_weight = restore_weight;
  ops.linear_as = linear;
  ops.linear_activation = linear_activation;
  ops.linear_backward = linear_backward;
}

}  // namespace vit::cpu
