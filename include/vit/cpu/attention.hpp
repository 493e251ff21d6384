/// Fused attention: a thread takes one head at a time, and goes through its queries in blocks.
/// Backward recomputes the weights from the log-sum-exp, so memory grows with N and not N².
#pragma once

#include "vit/cpu/attention_block.hpp"
#include "vit/cpu/attention_row.hpp"

namespace vit::cpu {
namespace detail {

/// Calls `visit(kernel, head, queries, sample, head index)` until every query has had its turn.
/// `queries` is a range for the block kernel and an index for the row kernel.
template <class Visit>
void for_all_queries(const AttentionSizes& sizes, const Projections& qkv, const Attended& attended,
                     const DropoutMask& mask, const Visit& visit) {
  const Index spare = sizes.queries % kLanes;
  const Index in_blocks = sizes.queries - (spare <= kLanes / 8 ? spare : 0);
  const HeadColumns columns(qkv, sizes);
  const Matrix y = as_matrix(attended.y);
  const Matrix log_sum_exp = as_matrix(attended.log_sum_exp);

  parallel_for(sizes.batch * sizes.heads, 4 * sizes.product_cost() + 4000, [&](Range part) {
    BlockAttention block(sizes);
    RowAttention row(sizes);
    for (Index item = part.begin; item < part.end; ++item) {
      const Index sample = item / sizes.heads;
      const Index index = item % sizes.heads;
      const Head head{.in = columns.of(sample, index),
                      .y = y.from(sample * sizes.queries, index * sizes.head_size),
                      .log_sum_exp = log_sum_exp.row(item),
                      .drops = mask.active(),
                      .mask = mask.active() ? mask.of_sample(sample) : SampleMask{},
                      .first_element = index * sizes.keys * sizes.keys};
      if (in_blocks > 0) block.begin(head);
      for (Index first = 0; first < in_blocks; first += BlockAttention::kMostQueries) {
        const Range queries{first, std::min(first + BlockAttention::kMostQueries, in_blocks)};
        visit(block, head, queries, sample, index);
      }
      for (Index query = in_blocks; query < sizes.queries; ++query)
        visit(row, head, query, sample, index);
    }
  });
}

}  // namespace detail

inline Attended attention(const Projections& qkv, Index heads, const DropoutMask& mask) {
  const AttentionSizes sizes(qkv, heads);
  Attended out{Tensor::empty({sizes.batch, sizes.queries, qkv.width()}),
               Tensor::empty({sizes.batch, heads, sizes.queries})};
  detail::for_all_queries(sizes, qkv, out, mask,
                          [](auto& kernel, const Head& head, auto queries, Index, Index) {
                            kernel.forward(head, queries);
                          });
  return out;
}

inline Projections attention_backward(const Tensor& dy, const Projections& qkv,
                                      const Attended& forward, const DropoutMask& mask) {
  const AttentionSizes sizes(qkv, forward.log_sum_exp.dim(1));
  Projections gradients = qkv.empty_like();
  const HeadColumns columns(gradients, sizes);
  detail::for_all_queries(
      sizes, qkv, {dy, forward.log_sum_exp}, mask,
      [&](auto& kernel, const Head& head, auto queries, Index sample, Index index) {
        kernel.backward(head, queries, columns.of(sample, index));
      });
  return gradients;
}

inline Tensor attention_weights(const Projections& qkv, Index heads) {
  const AttentionSizes sizes(qkv, heads);
  const HeadColumns columns(qkv, sizes);
  Tensor weights = Tensor::empty({sizes.batch, heads, sizes.queries, sizes.keys});
  const Matrix out = as_matrix(weights);
  parallel_for(sizes.batch * heads, 4 * sizes.product_cost(), [&](Range part) {
    const RowAttention row(sizes);
    for (Index item = part.begin; item < part.end; ++item) {
      const Qkv in = columns.of(item / heads, item % heads);
      for (Index query = 0; query < sizes.queries; ++query) {
        row.weights(in, query, out.row(item * sizes.queries + query));
      }
    }
  });
  return weights;
}

}  // namespace vit::cpu
