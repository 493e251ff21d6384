#pragma once

#include "vit/nn/layer_norm.hpp"
#include "vit/nn/mlp.hpp"

namespace vit {

/// SigLIP's pooling, [B, N, D] to [B, D]: one learned query attends over the tokens, and the result
/// x becomes x + mlp(norm(x)).
class AttentionPooling : public PerSampleLayer {
 public:
  AttentionPooling(Index embed_dim, Index num_heads, Index mlp_dim,
                   Activation activation = Activation::gelu, double eps = LayerNorm::kDefaultEps)
      : heads_(expect_positive("AttentionPooling", "num_heads", num_heads)),
        latent_(
            truncated_normal({1, 1, expect_positive("AttentionPooling", "embed_dim", embed_dim)})),
        qkv_(embed_dim, 3 * embed_dim),
        proj_(embed_dim, embed_dim),
        norm_(embed_dim, eps),
        mlp_(embed_dim, mlp_dim, 0, false, {activation}) {
    require(embed_dim % num_heads == 0, "AttentionPooling: embed_dim ", embed_dim,
            " is not divisible by num_heads ", num_heads);
  }

  std::string settings() const override { return text(heads_, " heads"); }
  double flops(Index tokens) const override {
    return qkv_.flops(1 + 2 * tokens) / 3 + 4 * static_cast<double>(tokens * width()) +
           proj_.flops(1) + mlp_.flops(1);
  }

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    expect_tokens("AttentionPooling", x, width());
    const Backend& ops = x.backend();
    const Tensor zeros = Tensor::zeros(x.shape().with(1, 1), x.dtype(), x.device());
    const Tensor latents = ops.embed_tokens(zeros, {}, latent_);  // a copy for each sample
    const Tensor q = qkv_.forward(latents, LinearOptions{.outputs = Range{0, width()}}, tape);
    const Tensor kv = qkv_.forward(x, LinearOptions{.outputs = Range{width(), 3 * width()}}, tape);
    const Attended attended = ops.attention(views(q, kv), {.heads = heads_});
    tape.save(Saved{q, kv, attended});

    const Tensor pooled = proj_.forward(attended.y, tape);  // [B, 1, D]
    const Tensor y = ops.add(pooled, mlp_.forward(norm_.forward(pooled, tape), tape));
    return y.reshape({x.dim(0), width()});
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const Backend& ops = dy.backend();
    const Tensor d_sum = dy.reshape({dy.dim(0), 1, width()});
    const Tensor d_pooled = norm_.backward(mlp_.backward(d_sum, tape), d_sum, tape);
    const Tensor d_attended = proj_.backward(d_pooled, tape);

    const auto [q, kv, attended] = tape.restore<Saved>();
    const Tensor dq = q.empty_like();
    const Tensor dkv = kv.empty_like();
    ops.attention_backward(views(dq, dkv), d_attended, views(q, kv), attended, {.heads = heads_});
    Tensor dx = qkv_.backward(dkv, tape);
    ops.embed_tokens_backward(qkv_.backward(dq, tape), 0, {}, tape.gradient(latent_));
    return dx;
  }

  void list_members(const Members& members) override {
    members.add("latent", latent_);
    members.add("qkv", qkv_);
    members.add("proj", proj_);
    members.add("norm", norm_);
    members.add("mlp", mlp_);
  }

  /// These see one token, so int8 would save little, and no mean would hide its rounding.
  void on_precision() override {
    if (precision() != DType::i8) return;
    for (const Linear* layer : {&proj_, &mlp_.fc1(), &mlp_.fc2()})
      layer->weight().set_precision(DType::f32);
  }

 private:
  struct Saved {
    Tensor q;   // [B, 1, D]
    Tensor kv;  // [B, N, 2D]
    Attended attended;
  };

  Index width() const { return proj_.in_features(); }
  QkvViews views(const Tensor& q, const Tensor& kv) const {
    return {{q}, {kv}, {kv, width()}, width()};
  }

  Index heads_;
  Parameter latent_;
  Linear qkv_;
  Linear proj_;
  LayerNorm norm_;
  Mlp mlp_;
};

}  // namespace vit
