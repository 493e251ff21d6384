/// Bilinear upsampling, from tokens [B, N, C] to maps [B, C, H, W], in fp32.
#pragma once

#include "kernels/vector.cuh"
#include "kernels/warp.cuh"
#include "vit/core/backend.hpp"

namespace vit::cuda {

/// A thread takes a pixel.
struct UpsampleTokens {
  float* maps;
  const float* tokens;
  Upsampling to;
  Index channels;

  VIT_DEVICE void operator()(Index at) const {
    const Index sample = at / to.pixels();
    const Index pixel = at % to.pixels();
    const BilinearAxis::Tap down = to.down.tap(pixel / to.across.outputs);
    const BilinearAxis::Tap across = to.across.tap(pixel % to.across.outputs);
    for (Index channel = 0; channel < channels; ++channel) {
      const float* x = tokens + sample * to.tokens() * channels + channel;
      const auto in_row = [&](Index row) {
        return (1 - across.share) * x[to.token(row, across.first) * channels] +
               across.share * x[to.token(row, across.second) * channels];
      };
      maps[(sample * channels + channel) * to.pixels() + pixel] =
          (1 - down.share) * in_row(down.first) + down.share * in_row(down.second);
    }
  }
};

/// A warp gathers one element's gradient from the pixels that read it. That needs no atomics, so
/// the sums repeat bit for bit.
struct UpsampleTokensBackward {
  float* gradient;
  const float* map_gradients;
  Upsampling to;
  Index channels;

  VIT_DEVICE void operator()(Index at) const {
    const Index sample = at / channels / to.tokens();
    const Index patch = at / channels % to.tokens() - to.prefix;
    const float* dy = map_gradients + (sample * channels + at % channels) * to.pixels();
    const float sum = sum_of_lanes(patch < 0 ? 0 : share_of_lane(dy, patch));
    if (lane_index() == 0) gradient[at] = sum;
  }

  VIT_DEVICE float share_of_lane(const float* dy, Index patch) const {
    const Index row = patch / to.across.inputs;
    const Index column = patch % to.across.inputs;
    const Index bottom = to.down.end_of_readers(row);
    const Index right = to.across.end_of_readers(column);
    float sum = 0;
    for (Index x = to.across.first_reader(column) + lane_index(); x < right; x += kWarp) {
      float in_column = 0;
      for (Index y = to.down.first_reader(row); y < bottom; ++y)
        in_column += to.down.tap(y).weight_of(row) * dy[y * to.across.outputs + x];
      sum += to.across.tap(x).weight_of(column) * in_column;
    }
    return sum;
  }
};

inline Tensor upsample_tokens(const Tensor& x, const Upsampling& to) {
  Tensor maps = x.empty_like({x.dim(0), x.dim(2), to.down.outputs, to.across.outputs});
  for_each(x.dim(0) * to.pixels(), UpsampleTokens{elements(maps), elements(x), to, x.dim(2)});
  return maps;
}

inline Tensor upsample_tokens_backward(const Tensor& dy, const Upsampling& to) {
  Tensor dx = dy.empty_like({dy.dim(0), to.tokens(), dy.dim(1)});
  for_each<kWarp>(dx.size(), UpsampleTokensBackward{elements(dx), elements(dy), to, dy.dim(1)});
  return dx;
}

inline void add_upsample_ops(Backend& ops) {
  ops.upsample_tokens = upsample_tokens;
  ops.upsample_tokens_backward = upsample_tokens_backward;
}

}  // namespace vit::cuda
