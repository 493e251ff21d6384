/// Bilinear upsampling, a channel at a time. The grid's few rows are widened first, so that nearly
/// all the work is mixing two whole rows.
#pragma once

#include <vector>

#include "vit/cpu/elementwise.hpp"

namespace vit::cpu {

inline std::vector<BilinearAxis::Tap> taps_of(const BilinearAxis& axis) {
  std::vector<BilinearAxis::Tap> taps(axis.outputs);
  for (Index i = 0; i < axis.outputs; ++i) taps[i] = axis.tap(i);
  return taps;
}

inline Tensor upsample_tokens(const Tensor& tokens, const Upsampling& to) {
  const Index channels = tokens.dim(2);
  const Index width = to.across.outputs;
  Tensor maps = Tensor::empty({tokens.dim(0), channels, to.down.outputs, width});
  const auto across = taps_of(to.across);
  parallel_for(tokens.dim(0) * channels, kPassCost * to.pixels(), [&](Range planes) {
    const Tensor widened = Tensor::empty({to.down.inputs, width});
    const Matrix wide = as_matrix(widened);
    for (Index plane = planes.begin; plane < planes.end; ++plane) {
      const float* x = tokens.data() + plane / channels * to.tokens() * channels + plane % channels;
      for (Index row = 0; row < to.down.inputs; ++row) {
        const float* patches = x + to.token(row, 0) * channels;
        for (Index i = 0; i < width; ++i) {
          const auto [left, right, share] = across[i];
          wide.row(row)[i] =
              (1 - share) * patches[left * channels] + share * patches[right * channels];
        }
      }
      float* y = maps.data() + plane * to.pixels();
      for (Index row = 0; row < to.down.outputs; ++row) {
        const BilinearAxis::Tap tap = to.down.tap(row);
        transform(
            y + row * width, width,
            [&](Vec a, Vec b) { return fma(b, tap.share, a * (1 - tap.share)); },
            wide.row(tap.first), wide.row(tap.second));
      }
    }
  });
  return maps;
}

inline Tensor upsample_tokens_backward(const Tensor& map_gradients, const Upsampling& to) {
  const Index channels = map_gradients.dim(1);
  const Index width = to.across.outputs;
  Tensor gradient = Tensor::zeros({map_gradients.dim(0), to.tokens(), channels});
  const auto across = taps_of(to.across);
  parallel_for(map_gradients.dim(0) * channels, kPassCost * to.pixels(), [&](Range planes) {
    const Tensor widened = Tensor::empty({to.down.inputs, width});
    const Matrix wide = as_matrix(widened);
    for (Index plane = planes.begin; plane < planes.end; ++plane) {
      widened.zero();
      const float* dy = map_gradients.data() + plane * to.pixels();
      for (Index row = 0; row < to.down.outputs; ++row) {
        const auto add = [&](float* sum, Vec weight) {
          transform(
              sum, width, [=](Vec so_far, Vec d) { return fma(d, weight, so_far); }, sum,
              dy + row * width);
        };
        const auto [above, below, share] = to.down.tap(row);
        add(wide.row(above), 1 - share);
        add(wide.row(below), share);
      }
      float* dx = gradient.data() + plane / channels * to.tokens() * channels + plane % channels;
      for (Index column = 0; column < to.across.inputs; ++column) {
        const Range readers{to.across.first_reader(column), to.across.end_of_readers(column)};
        for (Index row = 0; row < to.down.inputs; ++row) {
          float sum = 0;
          for (Index i = readers.begin; i < readers.end; ++i)
            sum += across[i].weight_of(column) * wide.row(row)[i];
          dx[to.token(row, column) * channels] = sum;
        }
      }
    }
  });
  return gradient;
}

inline void add_upsample_ops(Backend& ops) {
  ops.upsample_tokens = upsample_tokens;
  ops.upsample_tokens_backward = upsample_tokens_backward;
}

}  // namespace vit::cpu
