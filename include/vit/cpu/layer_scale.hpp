#pragma once

#include "vit/cpu/elementwise.hpp"

namespace vit::cpu {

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

}  // namespace vit::cpu
