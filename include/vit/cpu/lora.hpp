/// The ops of a LoRA adapter: the weight that it makes, and its gradients.
#pragma once

#include <array>

#include "vit/core/backend.hpp"
#include "vit/cpu/gemm/low_precision.hpp"

namespace vit::cpu {
namespace detail {

inline constexpr Index kMergedRows = 4;  // that share each load of A

/// to = weight + scale · b · a for up to `kMergedRows` rows. Fewer are made up by repeating the
/// last.
template <class T>
void merge_rows(MatrixOf<T> to, Matrix weight, Matrix b, Matrix a, float scale, Range rows) {
  std::array<Index, kMergedRows> row{};
  for (Index i = 0; i < kMergedRows; ++i) row[i] = std::min(rows.begin + i, rows.end - 1);
  for_each_vec(weight.row_stride, [=](Index column, auto lanes) VIT_INLINE_LAMBDA {
    Vec sums[kMergedRows];
    VIT_UNROLL for (Vec& sum : sums) sum = 0.0F;
    for (Index k = 0; k < b.row_stride; ++k) {
      const Vec of_a = load(a.row(k) + column, lanes);
      VIT_UNROLL for (Index i = 0; i < kMergedRows; ++i) {
        sums[i] = fma(b.row(row[i])[k], of_a, sums[i]);
      }
    }
    VIT_UNROLL for (Index i = 0; i < kMergedRows; ++i) {
      store(to.row(row[i]) + column, fma(sums[i], scale, load(weight.row(row[i]) + column, lanes)),
            lanes);
    }
  });
}

/// total [rank, N] += (left · thin)ᵀ · right, for `rows` of left [rows, K] and right [rows, N].
/// The wide operand is on the right of the second GEMM, so it is never transposed.
inline void add_through_rank(DType precision, Matrix total, AnyMatrix left, const Tensor& thin,
                             AnyMatrix right, Index rows) {
  const Index rank = thin.dim(1);
  const Tensor narrow = Tensor::empty({rows, rank});
  multiply(precision, {rows, rank, thin.dim(0), left, AnyMatrix::of(thin), AnyMatrix::of(narrow)});
  multiply(precision, {rank,
                       right.row_stride,
                       rows,
                       AnyMatrix::of(narrow).transposed(),
                       right,
                       {total.data, DType::f32, total.row_stride},
                       total});
}

inline Tensor transposed(const Tensor& matrix) {
  Tensor result = Tensor::empty({matrix.dim(1), matrix.dim(0)});
  const Matrix from = as_matrix(matrix);
  const Matrix to = as_matrix(result);
  for (Index i = 0; i < to.row_stride; ++i) {
    for (Index j = 0; j < from.row_stride; ++j) to.row(j)[i] = from.row(i)[j];
  }
  return result;
}

}  // namespace detail

inline Tensor lora_merge(const Tensor& weight, const LowRank& update, DType dtype) {
  Tensor merged = Tensor::empty(weight.shape(), dtype);
  const Index outputs = weight.dim(0);
  const Index inputs = update.a.dim(1);
  const Matrix from{weight.data(), inputs};
  constexpr Index kRows = detail::kMergedRows;
  with_type(dtype, [&]<class T>() {
    const MatrixOf<T> to{elements<T>(merged), inputs};
    parallel_for(ceil_div(outputs, kRows), 2 * kRows * update.a.size(), [&](Range own) {
      for (Index row = own.begin * kRows; row < own.end * kRows; row += kRows) {
        detail::merge_rows(to, from, as_matrix(update.b), as_matrix(update.a), update.scale,
                           {row, std::min(row + kRows, outputs)});
      }
    });
  });
  return merged;
}

inline void lora_backward(const LowRankGradients& gradients, const Tensor& dy, const Tensor& x,
                          const LowRank& update, DType precision) {
  constexpr Index kCachedRows = 32;  // of x and dy, each of which is read twice
  const Index rank = update.a.dim(0);
  const Index inputs = x.dim(-1);
  const Index outputs = dy.dim(-1);
  const Tensor a_transposed = detail::transposed(update.a);

  // Each thread sums its rows into dA [rank, in] and dBᵀ [rank, out] of its own, side by side.
  const Range all{0, count_rows(x)};
  const int parts = parallel_parts(all.size(), 4 * kLanes * (inputs + outputs));
  const Tensor partial_sums = Tensor::zeros({parts, rank, inputs + outputs});
  const Matrix sums = as_matrix(partial_sums);
  run_parts(parts, [&](int part) {
    const Range own = all.piece(part, parts);
    for (Index row = own.begin; row < own.end; row += kCachedRows) {
      const Index rows = std::min(kCachedRows, own.end - row);
      const AnyMatrix own_x = AnyMatrix::of(x).from_row(row);
      const AnyMatrix own_dy = AnyMatrix::of(dy).from_row(row);
      detail::add_through_rank(precision, sums.from(part * rank, 0), own_dy, update.b, own_x, rows);
      detail::add_through_rank(precision, sums.from(part * rank, inputs), own_x, a_transposed,
                               own_dy, rows);
    }
  });

  float* da = data_or_null(gradients.a);
  float* db = data_or_null(gradients.b);
  for (Index row = 0; row < parts * rank; ++row) {
    const float* sum = sums.row(row);
    const Index k = row % rank;
    for (Index i = 0; da != nullptr && i < inputs; ++i) da[k * inputs + i] += update.scale * sum[i];
    for (Index i = 0; db != nullptr && i < outputs; ++i)
      db[i * rank + k] += update.scale * sum[inputs + i];
  }
}

inline void add_lora_ops(Backend& ops) {
  ops.lora_merge = lora_merge;
  ops.lora_backward = lora_backward;
}

}  // namespace vit::cpu
