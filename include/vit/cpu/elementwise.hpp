#pragma once

#include <functional>

#include "vit/core/op_types.hpp"
#include "vit/cpu/math.hpp"
#include "vit/cpu/matrix.hpp"

namespace vit::cpu {

/// What one pass over an element costs, in the float operations that a product does meanwhile.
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

/// `slope` may be null, and `y` may be `x`.
VIT_ALWAYS_INLINE void gelu_span(float* y, float* slope, const float* x, Index count) {
  for_each_vec(count, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
    const ValueAndSlope out = gelu(load(x + i, lanes));
    store(y + i, out.value, lanes);
    if (slope != nullptr) store(slope + i, out.slope, lanes);
  });
}

inline Activated gelu(const Tensor& x, bool keep_slope) {
  Activated out{x.empty_like(), keep_slope ? x.empty_like() : Tensor{}};
  parallel_elements(x.size(), 6 * kPassCost, [&](Index first, Index count) {
    gelu_span(out.y.data() + first, keep_slope ? out.slope.data() + first : nullptr,
              x.data() + first, count);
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
  const auto is_narrow = [](DType type) { return type == DType::f16 || type == DType::bf16; };
  require(x.dtype() == DType::f32 ? is_narrow(dtype) : is_narrow(x.dtype()) && dtype == DType::f32,
          "cannot convert ", x.dtype(), " to ", dtype);
  Tensor y = Tensor::empty(x.shape(), dtype);
  if (dtype == DType::f16) detail::cast<Eigen::half, float>(y, x);
  if (dtype == DType::bf16) detail::cast<Eigen::bfloat16, float>(y, x);
  if (x.dtype() == DType::f16) detail::cast<float, Eigen::half>(y, x);
  if (x.dtype() == DType::bf16) detail::cast<float, Eigen::bfloat16>(y, x);
  return y;
}

}  // namespace vit::cpu
