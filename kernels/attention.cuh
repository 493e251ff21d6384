#pragma once

#include "kernels/attention/backward.cuh"
#include "kernels/cross_entropy.cuh"
#include "vit/core/backend.hpp"

namespace vit::cuda {

/// Checks that the kernels' int offsets reach all of each view, and returns whether every head's
/// rows are whole 16-byte units.
inline bool check_views(const QkvViews& qkv, Index heads) {
  bool aligned = true;
  for (const ColumnView* view : {&qkv.q, &qkv.k, &qkv.v}) {
    const Shape& shape = view->tensor.shape();
    require(shape[1] * std::max(shape[2], shape[0] * heads) < Index{1} << 30,
            "cuda: attention over ", shape,
            " is past the limit of 2^30 elements a sample, or rows of all heads");
    for (const Index columns : {qkv.width / heads, view->first, shape[2]})
      aligned = aligned && is_vectorizable(columns, view->tensor);
  }
  return aligned;
}

inline AttentionProblem attention_problem(const QkvViews& qkv, const AttentionOptions& options) {
  const Index head_size = qkv.width / options.heads;
  return {Divisor::of(options.heads),
          static_cast<int>(head_size),
          static_cast<int>(qkv.queries()),
          static_cast<int>(qkv.keys()),
          options.scale_for(head_size),
          check_views(qkv, options.heads),
          options.causal,
          options.dropout,
          elements(options.key_bias)};
}

template <class T>
HeadRows<T> head_rows(const Tensor& x, Index first_column = 0) {
  return {elements<T>(x) + first_column, static_cast<int>(x.dim(1)), static_cast<int>(x.dim(2))};
}

template <class T>
Qkv<T> head_rows(const QkvViews& qkv) {
  return {head_rows<T>(qkv.q.tensor, qkv.q.first), head_rows<T>(qkv.k.tensor, qkv.k.first),
          head_rows<T>(qkv.v.tensor, qkv.v.first)};
}

struct AttentionSizes {
  BlockSizes forward;
  BlockSizes queries;
  BlockSizes keys;
};

/// In fp32 a block is within the 64 KB that sm_75 has. With `mma` it is small enough that a GPU
/// with 99 KB runs several on each SM.
template <class Cores>
constexpr AttentionSizes attention_sizes(int size) {
  const BlockSizes plain{size <= 64 ? 4 : size <= 80 ? 2 : 1, 16, 16, 2};
  if (std::is_same_v<Cores, PlainCores>) return {plain, plain, plain};
  const int chunk = size <= 64 ? 64 : 32;
  if (std::is_same_v<Cores, WarpCores>)
    return {{4, 32, 32, 2}, {4, chunk, size <= 80 ? 32 : 16, 2}, {4, chunk, 16, 2}};
  return {{4, 64, 64, 2, size <= 64 ? 5 : 0},
          {4, 64, 64, 2},
          {4, 64, 32, 2,
           size <= 64   ? 4
           : size <= 80 ? 3
                        : 0}};
}

/// Calls `body.operator()<Cores, kSize>()` with the least size that the kernels are built for.
template <class Body>
void with_head_size(const Tensor& x, const AttentionProblem& problem, const Body& body) {
  const int head_size = problem.head_size;
  require(head_size <= 128, "cuda: attention heads of size ", head_size,
          " are larger than the limit of 128");
  const auto with_cores = [&]<int kSize>() {
    if (x.dtype() != DType::bf16) return body.template operator()<PlainCores, kSize>();
    if constexpr (kSize > 16) {
      if (build().wgmma && head_size == kSize && problem.aligned && !problem.mask.active() &&
          !problem.is_biased())
        return body.template operator()<GroupCores, kSize>();
    }
    body.template operator()<WarpCores, kSize>();
  };
  if (head_size <= 16) return with_cores.template operator()<16>();
  if (head_size <= 32) return with_cores.template operator()<32>();
  if (head_size <= 64) return with_cores.template operator()<64>();
  if (head_size <= 80) return with_cores.template operator()<80>();
  with_cores.template operator()<128>();
}

inline Attended attention(const QkvViews& qkv, const AttentionOptions& options) {
  const AttentionProblem problem = attention_problem(qkv, options);
  const Tensor& x = qkv.q.tensor;
  Attended out{x.empty_like(x.shape().with(2, qkv.width)),
               empty_floats({x.dim(0), options.heads, x.dim(1)}, x)};
  with_head_size(x, problem, [&]<class Cores, int kSize>() {
    using T = typename Cores::Element;
    const auto run_kernel = [&]<bool kBiased>() {
      using Kernel = AttentionForward<Cores, kSize, kBiased, attention_sizes<Cores>(kSize).forward>;
      const int blocks = Kernel::Block::blocks_for(problem.queries);
      launch(Kernel{problem, head_rows<T>(qkv), head_rows<T>(out.y), elements(out.log_sum_exp),
                    Divisor::of(blocks)},
             x.dim(0) * options.heads * blocks);
    };
    if constexpr (!std::is_same_v<Cores, GroupCores>) {
      if (problem.is_biased()) return run_kernel.template operator()<true>();
    }
    run_kernel.template operator()<false>();
  });
  return out;
}

inline void attention_backward(const QkvViews& gradients, const Tensor& dy, const QkvViews& qkv,
                               const Attended& forward, const AttentionOptions& options) {
  AttentionProblem problem = attention_problem(qkv, options);
  problem.aligned = check_views(gradients, options.heads) && problem.aligned &&
                    is_vectorizable(problem.head_size, dy, forward.y);
  const Index all_heads = dy.dim(0) * problem.heads.divisor;
  const Tensor room = empty_floats({all_heads, padded_queries(problem.queries), 2}, dy);
  auto* totals = reinterpret_cast<QueryTotals*>(elements(room));
  with_vectors(dy, problem.aligned, [&]<class T, int V>() {
    using Kernel = FindQueryTotals<T, V>;
    const Index rows = forward.log_sum_exp.size();
    launch(Kernel{problem, elements<T>(forward.y), elements<T>(dy), elements(forward.log_sum_exp),
                  totals, Divisor::of(problem.queries), rows},
           ceil_div(rows * Kernel::kLanes, Kernel::kThreads));
  });
  with_head_size(dy, problem, [&]<class Cores, int kSize>() {
    using T = typename Cores::Element;
    constexpr AttentionSizes kSizes = attention_sizes<Cores>(kSize);
    using Kernel = AttentionBackward<Cores, kSize, kSizes.queries, kSizes.keys>;
    const int blocks = Kernel::blocks_for(problem);
    launch(Kernel{problem, head_rows<T>(qkv), head_rows<T>(dy), totals, head_rows<T>(gradients),
                  Divisor::of(blocks)},
           all_heads * blocks);
  });
}

/// A warp takes one query of one head, and a lane one key at a time.
template <class T>
struct AttentionWeights {
  AttentionProblem problem;
  Qkv<T> in;
  float* weights;

  VIT_DEVICE void operator()(Index row) const {
    const auto [sample, head] = problem.heads.divide(static_cast<int>(row / problem.queries));
    const int column = head * problem.head_size;
    const Index query = row % problem.queries;
    const T* q = in.q.data + (Index{sample} * problem.queries + query) * in.q.stride + column;
    float* scores = weights + row * problem.keys;
    for (int key = lane_index(); key < problem.keys; key += kWarp) {
      const T* k = in.k.data + (Index{sample} * problem.keys + key) * in.k.stride + column;
      float sum = 0;
      for (int i = 0; i < problem.head_size; ++i)
        sum += static_cast<float>(q[i]) * static_cast<float>(k[i]);
      scores[key] = problem.causal && key > query ? -kInfinity : sum * problem.scale;
      if (problem.key_bias != nullptr)
        scores[key] += problem.key_bias[Index{sample} * problem.keys + key];
    }
    softmax_of_row(scores, scores, problem.keys);
  }
};

inline Tensor attention_weights(const QkvViews& qkv, const AttentionOptions& options) {
  const AttentionProblem problem = attention_problem(qkv, options);
  Tensor weights =
      empty_floats({qkv.batch(), options.heads, problem.queries, problem.keys}, qkv.q.tensor);
  with_type(qkv.q.tensor, [&]<class T>() {
    for_each<kWarp>(weights.size() / problem.keys,
                    AttentionWeights<T>{problem, head_rows<T>(qkv), elements(weights)});
  });
  return weights;
}

inline void add_attention_ops(Backend& ops) {
  ops.attention = attention;
  ops.attention_backward = attention_backward;
  ops.attention_weights = attention_weights;
}

}  // namespace vit::cuda
