#pragma once

#include "kernels/attention_kernels.cuh"
#include "kernels/cross_entropy.cuh"
#include "vit/core/op_types.hpp"

namespace vit::cuda {

inline AttentionProblem attention_problem(const Projections& qkv, Index heads,
                                          const DropoutMask& mask) {
  const Index head_size = qkv.width() / heads;
  return {static_cast<int>(heads),
          static_cast<int>(head_size),
          static_cast<int>(qkv.queries.dim(1)),
          static_cast<int>(qkv.keys_values.dim(1)),
          1 / std::sqrt(static_cast<float>(head_size)),
          is_vectorizable(head_size, qkv.queries, qkv.keys_values),
          mask};
}

template <class T>
HeadRows<T> head_rows(const Tensor& x, Index first_column = 0) {
  return {elements<T>(x) + first_column, static_cast<int>(x.dim(1)), static_cast<int>(x.dim(2))};
}

template <class T>
Qkv<T> head_rows(const Projections& qkv) {
  const Index last = qkv.keys_values.dim(2) - qkv.width();
  return {head_rows<T>(qkv.queries), head_rows<T>(qkv.keys_values, last - qkv.width()),
          head_rows<T>(qkv.keys_values, last)};
}

/// Calls `body.operator()<T, kSize>()` with the least size that the kernels are built for.
template <class Body>
void with_head_size(const Tensor& x, int head_size, const Body& body) {
  require(head_size <= 128, "cuda: attention heads of size ", head_size,
          " are larger than the limit of 128");
  with_type(x, [&]<class T>() {
    if (head_size <= 16) return body.template operator()<T, 16>();
    if (head_size <= 32) return body.template operator()<T, 32>();
    if (head_size <= 64) return body.template operator()<T, 64>();
    if (head_size <= 80) return body.template operator()<T, 80>();
    body.template operator()<T, 128>();
  });
}

template <class Kernel>
void launch_over_heads(const Kernel& kernel, Index all_heads, int own_side_rows) {
  launch(kernel, all_heads * ceil_div(own_side_rows, Kernel::Sizes::kOwnRows));
}

inline Attended attention(const Projections& qkv, Index heads, const DropoutMask& mask) {
  const AttentionProblem problem = attention_problem(qkv, heads, mask);
  const Tensor& x = qkv.queries;
  Attended out{x.empty_like(x.shape().with(2, qkv.width())),
               empty_floats({x.dim(0), heads, x.dim(1)}, x)};
  with_head_size(x, problem.head_size, [&]<class T, int kSize>() {
    launch_over_heads(AttentionForward<T, kSize>{problem, head_rows<T>(qkv), head_rows<T>(out.y),
                                                 elements(out.log_sum_exp)},
                      x.dim(0) * heads, problem.queries);
  });
  return out;
}

inline Projections attention_backward(const Tensor& dy, const Projections& qkv,
                                      const Attended& forward, const DropoutMask& mask) {
  AttentionProblem problem = attention_problem(qkv, forward.log_sum_exp.dim(1), mask);
  problem.aligned = problem.aligned && is_vectorizable(problem.head_size, dy);
  Projections out = qkv.empty_like();
  const Tensor expected = forward.log_sum_exp.empty_like();
  with_head_size(dy, problem.head_size, [&]<class T, int kSize>() {
    const AttentionGradients<T> gradients{problem,
                                          head_rows<T>(qkv),
                                          head_rows<T>(forward.y),
                                          head_rows<T>(dy),
                                          elements(forward.log_sum_exp),
                                          elements(expected),
                                          head_rows<T>(out)};
    const Index all_heads = dy.dim(0) * problem.heads;
    launch_over_heads(AttentionQueryGradients<T, kSize>{gradients}, all_heads, problem.queries);
    launch_over_heads(AttentionKeyGradients<T, kSize>{gradients}, all_heads, problem.keys);
  });
  return out;
}

/// A warp takes one query of one head, and a lane one key at a time.
template <class T>
struct AttentionWeights {
  AttentionProblem problem;
  Qkv<T> in;
  float* weights;

  VIT_DEVICE void operator()(Index row) const {
    const Index item = row / problem.queries;
    const Index sample = item / problem.heads;
    const Index column = item % problem.heads * problem.head_size;
    const T* q =
        in.q.data + (sample * problem.queries + row % problem.queries) * in.q.stride + column;
    float* scores = weights + row * problem.keys;
    for (int key = lane_index(); key < problem.keys; key += kWarp) {
      const T* k = in.k.data + (sample * problem.keys + key) * in.k.stride + column;
      float sum = 0;
      for (int i = 0; i < problem.head_size; ++i)
        sum += static_cast<float>(q[i]) * static_cast<float>(k[i]);
      scores[key] = sum * problem.scale;
    }
    softmax_of_row(scores, scores, problem.keys);
  }
};

inline Tensor attention_weights(const Projections& qkv, Index heads) {
  const AttentionProblem problem = attention_problem(qkv, heads, {});
  Tensor weights =
      empty_floats({qkv.queries.dim(0), heads, problem.queries, problem.keys}, qkv.queries);
  with_type(qkv.queries, [&]<class T>() {
    for_each<kWarp>(weights.size() / problem.keys,
                    AttentionWeights<T>{problem, head_rows<T>(qkv), elements(weights)});
  });
  return weights;
}

}  // namespace vit::cuda
