/// Sums over many blocks. Partial sums go through memory, not atomics, so results repeat bit for
/// bit.
#pragma once

#include <span>

#include "kernels/vector.cuh"

namespace vit::cuda {

/// out[strip] = the sum of a strip of rows. If there is one strip, it is added to `out` instead.
/// With a `slope`, `x` is first multiplied by it in place: the backward of bias and GELU in one
/// pass.
template <class T, int V>
struct SumStrips {
  static constexpr Index kRows = 32;
  float* out;
  T* x;
  const T* slope;
  Index rows;
  Index columns;
  Index stride;

  VIT_DEVICE void operator()(Index item) const {
    const Index first = item * V / columns * kRows;
    const Index count = rows - first < kRows ? rows - first : kRows;
    Index at = first * stride + item * V % columns;
    Floats<V> sum = rows <= kRows ? load<V>(out + item * V) : Floats<V>{};
    for (Index row = 0; row < count; ++row, at += stride) {
      Floats<V> values = load<V>(x + at);
      if (slope != nullptr) store(x + at, values = values * load<V>(slope + at));
      sum = sum + values;
    }
    store(out + item * V, sum);
  }
};

/// total[column] += the sum of that column of `x`, whose rows are `stride` apart. `total` may be
/// undefined.
inline void add_column_sums(const Tensor& total, const Tensor& x, Index rows, Index stride,
                            const Tensor& slope = {}) {
  if (!total.defined()) return;
  const Index columns = total.size();
  const Index strips = ceil_div(rows, SumStrips<float, 1>::kRows);
  const Tensor sums = strips == 1 ? total : empty_floats({strips, columns}, x);
  with_vectors(x, is_vectorizable(columns, x, sums, slope) && is_vectorizable(stride, x),
               [&]<class T, int V>() {
                 for_each(strips * columns / V,
                          SumStrips<T, V>{elements(sums), elements<T>(x), elements<T>(slope), rows,
                                          columns, stride});
               });
  if (strips > 1) add_column_sums(total, sums, strips, columns);
}

enum class Reduction : std::uint8_t {
  squares,  ///< out[block] = the sum of the squares of a block's share
  root,     ///< out[0] = the root of the sum
  add,      ///< out[0] += scale · the sum
};

template <int V>
struct Reduce {
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = kThreads / kWarp * sizeof(float);
  Reduction kind;
  float* out;
  const float* x;
  Index count;
  Index share;  // of one block
  float scale;

  VIT_DEVICE void operator()() const {
    const Index first = block_index() * share;
    const Index end = first + share < count ? first + share : count;
    float sum = 0;
    for (Index at = first + thread_index() * V; at < end; at += kThreads * V) {
      const Floats<V> values = load<V>(x + at);
      VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) sum +=
          kind == Reduction::squares ? values[i] * values[i] : values[i];
    }
    auto* of_warps = reinterpret_cast<float*>(shared_memory());
    sum = sum_of_lanes(sum);
    if (lane_index() == 0) of_warps[warp_index()] = sum;
    sync_block();
    if (thread_index() != 0) return;
    for (int warp = 1; warp < kThreads / kWarp; ++warp) sum += of_warps[warp];
    if (kind == Reduction::root) sum = sqrtf(sum);
    out[block_index()] = kind == Reduction::add ? *out + scale * sum : sum;
  }
};

inline void reduce(Reduction kind, float* out, const Tensor& x, Index share, float scale = 1) {
  const auto run = [&]<int V>() {
    launch(Reduce<V>{kind, out, elements(x), x.size(), share, scale}, ceil_div(x.size(), share));
  };
  is_vectorizable(x.size(), x) ? run.template operator()<4>() : run.template operator()<1>();
}

inline Tensor norm(std::span<const Tensor> tensors) {
  constexpr Index kShare = 8192;
  Index blocks = 0;
  for (const Tensor& tensor : tensors) blocks += ceil_div(tensor.size(), kShare);
  if (blocks == 0) return Tensor::zeros({}, DType::f32, tensors.front().device());

  const Tensor squares = empty_floats({blocks}, tensors.front());
  float* next = elements(squares);
  for (const Tensor& tensor : tensors) {
    reduce(Reduction::squares, next, tensor, kShare);
    next += ceil_div(tensor.size(), kShare);
  }
  Tensor result = empty_floats({}, squares);
  reduce(Reduction::root, elements(result), squares, blocks);
  return result;
}

}  // namespace vit::cuda
