#pragma once

#include <functional>

#include "vit/core/backend.hpp"
#include "vit/cpu/math.hpp"
#include "vit/cpu/matrix.hpp"

namespace vit::cpu {

/// What one pass over an element costs, in the FLOPs that a GEMM does in the same time.
inline constexpr Index kPassCost = 8;

/// `parallel_for` over elements, in pieces of whole registers.
template <class Body>
void parallel_elements(Index count, Index cost_each, const Body& body) {
  parallel_for(ceil_div(count, kLanes), cost_each * kLanes, [&](Range vecs) {
    body(vecs.begin * kLanes, std::min(vecs.end * kLanes, count) - vecs.begin * kLanes);
  });
}

/// out = formula(inputs...), element by element.
template <class Formula, class... Inputs>
const Tensor& map_into(const Tensor& out, const Formula& formula, const Inputs&... inputs) {
  parallel_elements(out.size(), kPassCost, [&](Index first, Index count) {
    transform(out.data() + first, count, formula, (inputs.data() + first)...);
  });
  return out;
}

/// A vector is one sample; otherwise samples lie along the first dimension.
inline Index rows_in_a_sample(const Tensor& x) {
  return x.rank() < 2 ? 1 : count_rows(x) / x.dim(0);
}

inline Tensor dropout(const Tensor& input, const DropoutMask& mask) {
  Tensor output = input.empty_like();
  const Matrix x = as_matrix(input);
  const Matrix y = as_matrix(output);
  const Index width = input.dim(-1);
  const Index rows_a_sample = rows_in_a_sample(input);
  parallel_for(count_rows(input), 2 * kPassCost * width, [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const RowMask kept(mask, row, rows_a_sample, width);
      for_each_vec(width, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
        store(y.row(row) + i, load(x.row(row) + i, lanes) * kept.at(i), lanes);
      });
    }
  });
  return output;
}

namespace detail {

template <class To, class From>
void cast(const Tensor& to, const Tensor& from) {
  const auto* source = static_cast<const From*>(from.raw());
  auto* target = static_cast<To*>(to.raw());
  parallel_elements(from.size(), kPassCost, [&](Index first, Index count) {
    for (Index i = first; i < first + count; ++i) target[i] = static_cast<To>(source[i]);
  });
}

}  // namespace detail

inline Tensor convert(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  const auto is_16_bit = [](DType type) { return type == DType::f16 || type == DType::bf16; };
  require(x.dtype() == DType::f32 ? is_16_bit(dtype) : is_16_bit(x.dtype()) && dtype == DType::f32,
          "cannot convert ", x.dtype(), " to ", dtype);
  Tensor y = Tensor::empty(x.shape(), dtype);
  if (dtype == DType::f16) detail::cast<Eigen::half, float>(y, x);
  if (dtype == DType::bf16) detail::cast<Eigen::bfloat16, float>(y, x);
  if (x.dtype() == DType::f16) detail::cast<float, Eigen::half>(y, x);
  if (x.dtype() == DType::bf16) detail::cast<float, Eigen::bfloat16>(y, x);
  return y;
}

inline Tensor scale_columns(const Tensor& input, const Tensor& gain) {
  Tensor output = input.empty_like();
  const Matrix x = as_matrix(input);
  const Matrix y = as_matrix(output);
  const Index width = input.dim(-1);
  parallel_for(count_rows(input), kPassCost * width, [&, gains = gain.data()](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row)
      transform(y.row(row), width, std::multiplies{}, x.row(row), gains);
  });
  return output;
}

inline Tensor scale_columns_backward(const Tensor& dy, const Tensor& x, const Tensor& gain,
                                     const Tensor& gain_gradient) {
  if (gain_gradient.defined()) {
    const Index width = dy.dim(-1);
    const int parts = parallel_parts(count_rows(dy), kPassCost * width);
    const Tensor partial_sums = Tensor::zeros({parts, round_up(width, kFloatsALine)});
    const Matrix partial = as_matrix(partial_sums);
    run_parts(parts, [&, d = as_matrix(dy), inputs = as_matrix(x)](int part) {
      const Range rows = Range{0, count_rows(dy)}.piece(part, parts);
      for (Index row = rows.begin; row < rows.end; ++row) {
        transform(
            partial.row(part), width, [](Vec a, Vec b, Vec sum) { return fma(a, b, sum); },
            d.row(row), inputs.row(row), partial.row(part));
      }
    });
    add_column_sums(gain_gradient.data(), partial, parts, width);
  }
  return scale_columns(dy, gain);
}

inline void add_elementwise_ops(Backend& ops) {
  using In = Backend::In;
  ops.dropout = dropout;
  ops.add = [](In a, In b) { return map_into(a.empty_like(), std::plus{}, a, b); };
  ops.multiply = [](In a, In b) { return map_into(a.empty_like(), std::multiplies{}, a, b); };
  ops.scale = [](In x, float factor) {
    return map_into(
        x.empty_like(), [factor](Vec value) { return value * factor; }, x);
  };
  ops.accumulate = [](In total, In x) { map_into(total, std::plus{}, total, x); };
  ops.accumulate_sum = [](In total, In x, float scale) {
    *total.data() += scale * sum(x.data(), x.size());
  };
  ops.convert = convert;
  ops.scale_columns = scale_columns;
  ops.scale_columns_backward = scale_columns_backward;
}

}  // namespace vit::cpu
