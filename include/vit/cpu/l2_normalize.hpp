/// y = x / max(‖x‖, kLeastNorm), over each row.
#pragma once

#include <cmath>

#include "vit/cpu/elementwise.hpp"

namespace vit::cpu {

inline Tensor l2_normalize(const Tensor& input) {
  Tensor output = input.empty_like();
  const Matrix x = as_matrix(input);
  const Matrix y = as_matrix(output);
  const Index width = input.dim(-1);
  parallel_for(count_rows(input), 2 * kPassCost * width, [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Vec scale = 1 / std::max(std::sqrt(dot(x.row(row), x.row(row), width)), kLeastNorm);
      transform(
          y.row(row), width, [scale](Vec value) { return value * scale; }, x.row(row));
    }
  });
  return output;
}

/// dx = (dy - y (y · dy)) / ‖x‖. Below the least norm the divisor is a constant.
inline Tensor l2_normalize_backward(const Tensor& output_gradient, const Tensor& input) {
  Tensor gradient = input.empty_like();
  const Matrix x = as_matrix(input);
  const Matrix dy = as_matrix(output_gradient);
  const Matrix dx = as_matrix(gradient);
  const Index width = input.dim(-1);
  parallel_for(count_rows(input), 3 * kPassCost * width, [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float norm = std::sqrt(dot(x.row(row), x.row(row), width));
      const float scale = 1 / std::max(norm, kLeastNorm);
      const float along =
          norm < kLeastNorm ? 0 : dot(x.row(row), dy.row(row), width) * scale * scale;
      transform(
          dx.row(row), width, [=](Vec d, Vec value) { return (d - value * along) * scale; },
          dy.row(row), x.row(row));
    }
  });
  return gradient;
}

inline void add_l2_normalize_ops(Backend& ops) {
  ops.l2_normalize = l2_normalize;
  ops.l2_normalize_backward = l2_normalize_backward;
}

}  // namespace vit::cpu
