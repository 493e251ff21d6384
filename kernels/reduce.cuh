/// Sums over many blocks. Partial sums go through memory, not atomics, so runs repeat exactly.
#pragma once

#include <span>

#include "kernels/vector.cuh"
#include "kernels/warp.cuh"

namespace vit::cuda {

/// out[strip] = the sum of a strip of rows; or if there is one strip, that is added to `out`. A
/// block takes 8 vectors of each row. With a `derivative`, `x` is first multiplied by it in place:
/// the backward of bias and activation in one pass.
template <class T, int V>
struct SumStrips {
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = kThreads * V * sizeof(float);
  static constexpr int kAcross = 8;
  static constexpr int kDown = kThreads / kAcross;
  static constexpr int kColumns = kAcross * V;
  static constexpr int kAtOnce = 4;  // rows that a thread waits for together
  static constexpr int kRows = 512;
  float* out;
  T* x;
  const T* derivative;
  Index rows;
  Index columns;
  Index stride;

  VIT_DEVICE Floats<V> sum_of_rows(Index first, Index end, Index column) const {
    Floats<V> sum{};
    for (Index row = first; row < end; row += kAtOnce * kDown) {
      Stored<T, V> values[kAtOnce];
      Stored<T, V> derivatives[kAtOnce];
      const auto for_each_row = [&](const auto& visit) {
        VIT_DEVICE_UNROLL for (int i = 0; i < kAtOnce; ++i) {
          if (row + i * kDown < end) visit(i, (row + i * kDown) * stride + column);
        }
      };
      for_each_row([&](int i, Index at) {
        values[i] = load_stored<V>(x + at);
        if (derivative != nullptr) derivatives[i] = load_stored<V>(derivative + at);
      });
      for_each_row([&](int i, Index at) {
        Floats<V> value = values[i].floats();
        if (derivative != nullptr) store(x + at, value = value * derivatives[i].floats());
        sum = sum + value;
      });
    }
    return sum;
  }

  VIT_DEVICE void operator()() const {
    const auto across = static_cast<int>((columns + kColumns - 1) / kColumns);
    const Index strip = block_index() / across;
    const Index first_column = Index{block_index() % across} * kColumns;
    const Index column = first_column + thread_index() % kAcross * V;
    const Index end = (strip + 1) * kRows < rows ? (strip + 1) * kRows : rows;
    auto* sums = reinterpret_cast<float*>(shared_memory());  // [kDown, kColumns]
    store(sums + thread_index() * V, sum_of_rows(strip * kRows + thread_index() / kAcross,
                                                 column < columns ? end : 0, column));
    sync_block();
    if (thread_index() >= kColumns || first_column + thread_index() >= columns) return;
    float& result = out[strip * columns + first_column + thread_index()];
    float total = 0;
    VIT_DEVICE_UNROLL for (int i = 0; i < kDown; ++i) total += sums[i * kColumns + thread_index()];
    result = rows <= kRows ? result + total : total;
  }
};

/// total[column] += the sum of that column of `x`, whose rows are `stride` apart.
inline void sum_columns(const Tensor& total, const Tensor& x, Index stride,
                        const Tensor& derivative = {}) {
  const Index rows = x.size() / stride;
  const Index columns = total.size();
  const Index strips = ceil_div(rows, SumStrips<float, 1>::kRows);
  const Tensor sums = strips == 1 ? total : empty_floats({strips, columns}, x);
  with_vectors(x, is_vectorizable(columns, x, derivative) && is_vectorizable(stride, x),
               [&]<class T, int V>() {
                 launch(SumStrips<T, V>{elements(sums), elements<T>(x), elements<T>(derivative),
                                        rows, columns, stride},
                        strips * ceil_div(columns, SumStrips<T, V>::kColumns));
               });
  if (strips > 1) sum_columns(total, sums, columns);
}

/// The same for a parameter's gradient, which may be undefined. By default the rows are as wide.
inline void add_column_sums(const Tensor& gradient, const Tensor& x, Index stride = 0) {
  SideStreams::add_to(gradient,
                      [&] { sum_columns(gradient, x, stride > 0 ? stride : gradient.size()); });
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

}  // namespace vit::cuda
