/// Attention for one query, which would fill a single lane of a block. It serves the last block's
/// class token, and the odd query in ViT's lengths of 16k + 1. In bf16 a block is quicker even
/// then.
#pragma once

#include "vit/cpu/attention/head.hpp"

namespace vit::cpu {

class RowAttention {
 public:
  explicit RowAttention(const AttentionSizes& sizes)
      : n_(sizes.keys),
        d_(sizes.head_size),
        scale_(sizes.scale),
        causal_(sizes.causal),
        scratch_(3 * Scratch::size_of(1, n_)) {}

  /// Writes the query's softmax, and returns the log₂ of its denominator.
  float weights(const Qkv<float>& in, const float* key_bias, Index query, float* out) const {
    dot_products(out, in.k, in.q.row(query));
    for (Index key = 0; key_bias != nullptr && key < n_; ++key) out[key] += key_bias[key] / scale_;
    const Index seen = causal_ ? query + 1 : n_;
    std::fill(out + seen, out + n_, 0.0F);
    return softmax_row(out, out, seen, scale_ * kLog2E);
  }

  void forward(const Head<float>& head, Index query) {
    head.log_sum_exp[query] = weights(head.in, head.key_bias, query, p_);
    if (head.drops) transform(p_, n_, std::multiplies{}, p_, kept(head, query));
    weighted_sum(head.y.row(query), p_, head.in.v);
  }

  /// Writes the query's row of dQ. Writes dK and dV for the first query, and adds to them after.
  void backward(const Head<float>& head, Index query, const Qkv<float>& gradients) {
    const float* q = head.in.q.row(query);
    const float* dy = head.y.row(query);
    dot_products(p_, head.in.k, q);
    dot_products(ds_, head.in.v, dy);  // dP, until it becomes dS
    const float shift = -head.log_sum_exp[query];
    transform(
        p_, n_, [&](Vec score) { return exp2(fma(score, scale_ * kLog2E, shift)); }, p_);

    if (head.drops) transform(ds_, n_, std::multiplies{}, ds_, kept(head, query));
    const float expected = dot(p_, ds_, n_);
    transform(
        ds_, n_, [&](Vec p, Vec dp) { return p * scale_ * (dp - expected); }, p_, ds_);
    if (head.drops) transform(p_, n_, std::multiplies{}, p_, factors_);

    outer_product(gradients.v, p_, dy, query > 0);
    outer_product(gradients.k, ds_, q, query > 0);
    weighted_sum(gradients.q.row(query), ds_, head.in.k);
  }

 private:
  void dot_products(float* out, Matrix rows, const float* vector) const {
    for (Index key = 0; key < n_; ++key) out[key] = dot(rows.row(key), vector, d_);
  }

  void weighted_sum(float* out, const float* weights, Matrix rows) const {
    for_each_vec(d_, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
      Vec total = 0.0F;
      for (Index key = 0; key < n_; ++key)
        total = fma(weights[key], load(rows.row(key) + i, lanes), total);
      store(out + i, total, lanes);
    });
  }

  void outer_product(Matrix out, const float* column, const float* row, bool accumulate) const {
    for_each_vec(d_, [&, keys = n_](Index i, auto lanes) VIT_INLINE_LAMBDA {
      const Vec values = load(row + i, lanes);
      for (Index key = 0; key < keys; ++key) {
        float* at = out.row(key) + i;
        store(at, fma(column[key], values, accumulate ? load(at, lanes) : 0.0F), lanes);
      }
    });
  }

  const float* kept(const Head<float>& head, Index query) {
    for (Index key = 0; key < n_; ++key) {
      factors_[key] =
          head.mask.factor(static_cast<std::uint32_t>(head.first_element + key * n_ + query));
    }
    return factors_;
  }

  Index n_;  // keys
  Index d_;  // the head size
  float scale_;
  bool causal_;
  Scratch scratch_;
  float* p_ = scratch_.take(1, n_).data;
  float* ds_ = scratch_.take(1, n_).data;
  float* factors_ = scratch_.take(1, n_).data;
};

}  // namespace vit::cpu
