/// A warp takes a row. It passes over the row more than once, but only the first pass leaves the
/// cache.
#pragma once

#include "kernels/reduce.cuh"
#include "vit/core/op_types.hpp"

namespace vit::cuda {

template <class T, int V>
struct AddAndNormalize {
  const T* x;
  const T* branch;  // may be null; `sum` is then `x`
  TensorMask dropout;
  T* sum;
  T* y;
  float* statistics;
  const float* weight;
  const float* bias;
  int width;
  float eps;

  VIT_DEVICE void operator()(Index row) const {
    const Index start = row * width;
    float total = 0;
    for (int column = lane_index() * V; column < width; column += kWarp * V) {
      const Index at = start + column;
      if (branch != nullptr)
        store(sum + at, load<V>(x + at) + dropout.apply(load<V>(branch + at), at));
      const Floats<V> rounded = load<V>(sum + at);  // as backward will see it
      VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) total += rounded[i];
    }
    const float mean = sum_of_lanes(total) / width;

    float squares = 0;
    for (int column = lane_index() * V; column < width; column += kWarp * V) {
      const Floats<V> values = load<V>(sum + start + column);
      VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) squares +=
          (values[i] - mean) * (values[i] - mean);
    }
    const float scale = 1 / sqrtf(sum_of_lanes(squares) / width + eps);
    if (lane_index() == 0) store(statistics + 2 * row, Floats<2>{{mean, scale}});

    for (int column = lane_index() * V; column < width; column += kWarp * V) {
      Floats<V> standard = load<V>(sum + start + column);
      VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) standard[i] = (standard[i] - mean) * scale;
      store(y + start + column, standard * load<V>(weight + column) + load<V>(bias + column));
    }
  }
};

inline Normalized layer_norm(const PendingSum& input, const Tensor& weight, const Tensor& bias,
                             float eps) {
  const Tensor& x = input.x;
  const Index rows = x.size() / x.dim(-1);
  Normalized out{input.branch.defined() ? x.empty_like() : x, x.empty_like(),
                 empty_floats({rows, 2}, x)};
  with_vectors(x, is_vectorizable(x.dim(-1), x, input.branch, weight, bias), [&]<class T, int V>() {
    for_each<kWarp>(
        rows, AddAndNormalize<T, V>{elements<T>(x), elements<T>(input.branch),
                                    TensorMask::of(x, input.mask), elements<T>(out.sum),
                                    elements<T>(out.y), elements(out.statistics), elements(weight),
                                    elements(bias), static_cast<int>(x.dim(-1)), eps});
  });
  return out;
}

/// A block takes a strip of rows: first along each row for dx, then down each column for the
/// strip's share of the parameters' gradients.
template <class T, int V>
struct NormalizeBackward {
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = 0;
  static constexpr int kRows = 32;
  const T* dy;
  const T* bypass;  // may be null
  const T* sum;
  const float* statistics;
  const float* weight;
  T* dx;
  float* weight_shares;  // [strips, width]
  float* bias_shares;
  Index rows;
  int width;

  VIT_DEVICE Floats<V> standard(Index row, int column) const {
    const Floats<2> mean_and_scale = load<2>(statistics + 2 * row);
    Floats<V> z = load<V>(sum + row * width + column);
    VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) z[i] =
        (z[i] - mean_and_scale[0]) * mean_and_scale[1];
    return z;
  }

  /// With z the standardised row and g = dy · weight: dx = (g - mean(g) - z · mean(g · z)) · scale.
  VIT_DEVICE void along_row(Index row) const {
    const Index start = row * width;
    float g_mean = 0;
    float gz_mean = 0;
    for (int column = lane_index() * V; column < width; column += kWarp * V) {
      const Floats<V> g = load<V>(dy + start + column) * load<V>(weight + column);
      const Floats<V> z = standard(row, column);
      VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) {
        g_mean += g[i];
        gz_mean += g[i] * z[i];
      }
    }
    g_mean = sum_of_lanes(g_mean) / width;
    gz_mean = sum_of_lanes(gz_mean) / width;
    const float scale = statistics[2 * row + 1];
    for (int column = lane_index() * V; column < width; column += kWarp * V) {
      Floats<V> g = load<V>(dy + start + column) * load<V>(weight + column);
      const Floats<V> z = standard(row, column);
      VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) g[i] = (g[i] - g_mean - z[i] * gz_mean) * scale;
      store(dx + start + column, bypass != nullptr ? g + load<V>(bypass + start + column) : g);
    }
  }

  VIT_DEVICE void operator()() const {
    const Index first = Index{block_index()} * kRows;
    const Index end = first + kRows < rows ? first + kRows : rows;
    for (Index row = first + warp_index(); row < end; row += kThreads / kWarp) along_row(row);

    for (int column = thread_index() * V; column < width; column += kThreads * V) {
      Floats<V> d_weight{};
      Floats<V> d_bias{};
      for (Index row = first; row < end; ++row) {
        const Floats<V> d = load<V>(dy + row * width + column);
        d_weight = d_weight + d * standard(row, column);
        d_bias = d_bias + d;
      }
      store(weight_shares + Index{block_index()} * width + column, d_weight);
      store(bias_shares + Index{block_index()} * width + column, d_bias);
    }
  }
};

inline Tensor layer_norm_backward(const Tensor& dy, const Tensor& bypass, const Tensor& sum,
                                  const Tensor& statistics, const Tensor& weight,
                                  const AffineGradients& gradients) {
  const Index width = dy.dim(-1);
  const Index rows = dy.size() / width;
  const Index strips = ceil_div(rows, NormalizeBackward<float, 1>::kRows);
  const AffineGradients shares{empty_floats({strips, width}, dy),
                               empty_floats({strips, width}, dy)};
  Tensor dx = dy.empty_like();
  with_vectors(dy, is_vectorizable(width, dy, bypass, sum, weight), [&]<class T, int V>() {
    launch(NormalizeBackward<T, V>{elements<T>(dy), elements<T>(bypass), elements<T>(sum),
                                   elements(statistics), elements(weight), elements<T>(dx),
                                   elements(shares.weight), elements(shares.bias), rows,
                                   static_cast<int>(width)},
           strips);
  });
  add_column_sums(gradients.weight, shares.weight, strips, width);
  add_column_sums(gradients.bias, shares.bias, strips, width);
  return dx;
}

}  // namespace vit::cuda
