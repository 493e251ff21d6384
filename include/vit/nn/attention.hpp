#pragma once

#include "vit/nn/linear.hpp"

namespace vit {

/// Self-attention over [B, N, D]: softmax(Q Kᵀ / √head size) V for each head, then a projection.
/// `dropout` acts on the attention weights.
class MultiHeadAttention : public PerSampleLayer {
 public:
  MultiHeadAttention(Index embed_dim, Index num_heads, double dropout = 0)
      : heads_(expect_positive("MultiHeadAttention", "num_heads", num_heads)),
        dropout_(expect_rate("MultiHeadAttention", "dropout", dropout)),
        qkv_(expect_positive("MultiHeadAttention", "embed_dim", embed_dim), 3 * embed_dim),
        proj_(embed_dim, embed_dim) {
    require(embed_dim % num_heads == 0, "MultiHeadAttention: embed_dim ", embed_dim,
            " is not divisible by num_heads ", num_heads);
  }

  void set_dropout(double rate) { dropout_ = expect_rate("MultiHeadAttention", "dropout", rate); }
  Index embed_dim() const { return proj_.in_features(); }

  /// The output of the first `queries` tokens alone, [B, queries, D]. They attend to all tokens.
  Tensor attend(const Tensor& x, Index queries, Tape& tape) const {
    const Backend& ops = x.backend();
    const Tensor asking = queries == x.dim(1) ? x : ops.first_tokens(x, queries);
    const Projections qkv = project(asking, x);
    if (auto* maps = tape.attention_maps()) maps->push_back(ops.attention_weights(qkv, heads_));

    const DropoutMask mask = dropout_mask(tape, dropout_);
    const Attended attended = ops.attention(qkv, heads_, mask);
    tape.save(x, asking, qkv.queries, qkv.keys_values, attended.y, attended.log_sum_exp, mask);
    return ops.linear(attended.y, proj_.weight(), proj_.bias().value_for(x.dtype()));
  }

  Tensor attend_backward(const Tensor& dy, Tape& tape) {
    const Backend& ops = dy.backend();
    Attended attended;
    Projections qkv;
    for (Tensor* saved : {&attended.log_sum_exp, &attended.y, &qkv.keys_values, &qkv.queries}) {
      *saved = tape.restore();
    }
    const Tensor asking = tape.restore();
    const Tensor d_attended =
        ops.linear_backward(dy, attended.y, proj_.weight(), proj_.gradients());
    const Projections d_qkv =
        ops.attention_backward(d_attended, qkv, attended, tape.restore<DropoutMask>());
    return project_backward(d_qkv, asking, tape.restore());
  }

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    expect_tokens("MultiHeadAttention", x, embed_dim());
    return attend(x, x.dim(1), tape);
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override { return attend_backward(dy, tape); }

  void list_members(const Members& members) override {
    members.add("qkv", qkv_);
    members.add("proj", proj_);
  }

 private:
  // The parts of the fused projection's bias or gradients. A frozen one's is undefined.
  Tensor q_part(const Tensor& all) const { return all.defined() ? all.slice(0, embed_dim()) : all; }
  Tensor kv_part(const Tensor& all) const {
    return all.defined() ? all.slice(embed_dim(), all.dim(0)) : all;
  }

  Weight q_weight() const { return qkv_.weight().for_products().slice(0, embed_dim()); }
  Weight kv_weight() const {
    return qkv_.weight().for_products().slice(embed_dim(), 3 * embed_dim());
  }

  Projections project(const Tensor& asking, const Tensor& x) const {
    const Backend& ops = x.backend();
    const Tensor& bias = qkv_.bias().value_for(x.dtype());
    if (asking.raw() == x.raw()) {
      const Tensor packed = ops.linear(x, qkv_.weight(), bias);
      return {packed, packed};
    }
    return {ops.linear(asking, q_weight(), q_part(bias)),
            ops.linear(x, kv_weight(), kv_part(bias))};
  }

  Tensor project_backward(const Projections& d_qkv, const Tensor& asking, const Tensor& x) {
    const Backend& ops = x.backend();
    const AffineGradients all = qkv_.gradients();
    if (d_qkv.packed()) return ops.linear_backward(d_qkv.queries, x, qkv_.weight(), all);
    Tensor dx = ops.linear_backward(d_qkv.keys_values, x, kv_weight(),
                                    {kv_part(all.weight), kv_part(all.bias)});
    ops.add_to_first_tokens(dx, ops.linear_backward(d_qkv.queries, asking, q_weight(),
                                                    {q_part(all.weight), q_part(all.bias)}));
    return dx;
  }

  Index heads_;
  float dropout_;
  Linear qkv_;  // its outputs are Q, K and V, each head after head
  Linear proj_;
};

}  // namespace vit
