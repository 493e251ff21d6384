#pragma once

#include <optional>

#include "vit/nn/layer_norm.hpp"
#include "vit/nn/linear.hpp"
#include "vit/nn/token_merger.hpp"

namespace vit {

/// What an encoder gives the attention of all its blocks, besides the tokens.
struct AttentionContext {
  Rope rope{};                    ///< turns Q and K, if it has a table
  bool causal = false;            ///< a token sees no later one; for inference
  TokenMerger* merger = nullptr;  ///< biases the keys, and matches them; for inference
};

/// Self-attention over [B, N, D]: softmax(Q Kᵀ / √head size) V for each head, then a projection.
/// `dropout` acts on the attention weights. With `norm_eps` a LayerNorm precedes the projection.
class MultiHeadAttention : public PerSampleLayer {
 public:
  MultiHeadAttention(Index embed_dim, Index num_heads, double dropout = 0,
                     std::optional<double> norm_eps = {})
      : heads_(expect_positive("MultiHeadAttention", "num_heads", num_heads)),
        dropout_(expect_rate("MultiHeadAttention", "dropout", dropout)),
        qkv_(expect_positive("MultiHeadAttention", "embed_dim", embed_dim), 3 * embed_dim),
        proj_(embed_dim, embed_dim) {
    require(embed_dim % num_heads == 0, "MultiHeadAttention: embed_dim ", embed_dim,
            " is not divisible by num_heads ", num_heads);
    if (norm_eps) norm_.emplace(embed_dim, *norm_eps);
  }

  /// Its outputs are Q, K and V, each head after head.
  Linear& qkv() { return qkv_; }
  Linear& proj() { return proj_; }
  Index embed_dim() const { return embed_dim_; }
  std::optional<DType> operand_type() const { return shared_operand_type(qkv_, proj_); }
  void set_dropout(double rate) { dropout_ = expect_rate("MultiHeadAttention", "dropout", rate); }

  using Layer::forward;

  /// Only the first `num_queries` tokens are queries, and they attend to all: [B, num_queries, D].
  /// If `qkv` is wrapped, every token is a query.
  Tensor forward(const Tensor& x, Index num_queries, Tape& tape,
                 const AttentionContext& context = {}) const {
    return run_forward(
        x, tape, [&](const Tensor& input) { return attend(input, num_queries, tape, context); });
  }

  std::string settings() const override { return text(heads_, " heads"); }
  double flops(Index tokens) const override { return flops(tokens, tokens); }
  double flops(Index tokens, Index num_queries) const {
    return qkv_.flops(tokens) - qkv_.flops(tokens - num_queries) / 3 + proj_.flops(num_queries) +
           4 * static_cast<double>(tokens * num_queries) * embed_dim_;
  }

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    expect_tokens("MultiHeadAttention", x, embed_dim_);
    return attend(x, x.dim(1), tape, {});
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const Backend& ops = dy.backend();
    Tensor d_attended = proj_.backward(dy, tape);
    if (norm_) d_attended = ops.convert(norm_->backward(d_attended, tape), d_attended.dtype());
    auto saved = tape.restore<Saved>();
    const Tensor d_projected = saved.qkv.k.tensor.empty_like();
    const Tensor d_queries = saved.queries_apart ? saved.qkv.q.tensor.empty_like() : Tensor{};
    const QkvViews d_qkv = views(d_projected, d_queries);
    ops.attention_backward(d_qkv, d_attended, saved.qkv, saved.attended, saved.options);
    saved.rope.inverse = true;
    if (saved.rope.table.defined()) ops.rope(d_qkv, saved.rope);

    Tensor dx = qkv_.backward(d_projected, tape);
    if (saved.queries_apart) ops.add_to_first_tokens(dx, qkv_.backward(d_queries, tape));
    return dx;
  }

  void list_members(const Members& members) override {
    members.add("qkv", qkv_);
    if (norm_) members.add("norm", *norm_);
    members.add("proj", proj_);
  }

 private:
  struct Saved {
    QkvViews qkv;
    bool queries_apart;  // Q came from a GEMM of its own
    Attended attended;
    AttentionOptions options;
    Rope rope;
  };

  /// `projected` is [B, N, 3D], or K and V alone, [B, N, 2D], if there are `queries` [B, Q, D].
  QkvViews views(const Tensor& projected, const Tensor& queries = {}) const {
    if (!queries.defined()) return QkvViews::split(projected);
    return {{queries}, {projected}, {projected, embed_dim_}, embed_dim_};
  }

  Tensor attend(const Tensor& x, Index num_queries, Tape& tape,
                const AttentionContext& context) const {
    const Backend& ops = x.backend();
    TokenMerger* merger = context.merger;
    const Index width = embed_dim_;
    require(qkv_.out_features() == 3 * width, "MultiHeadAttention: qkv has ", qkv_.out_features(),
            " outputs, not ", 3 * width);
    const bool queries_apart = num_queries < x.dim(1) && !qkv_.is_wrapped();
    const auto project = [&](const Tensor& tokens, std::optional<Range> outputs) {
      return qkv_.forward(tokens, LinearOptions{.outputs = outputs, .keeps_type = true}, tape);
    };
    QkvViews qkv;
    if (queries_apart) {
      const Tensor queries = project(ops.first_tokens(x, num_queries), Range{0, width});
      qkv = views(project(x, Range{width, 3 * width}), queries);
    } else {
      qkv = views(project(x, {}));
    }
    const Rope rope = fitted(context.rope, x);
    if (rope.table.defined()) ops.rope(qkv, rope);
    const AttentionOptions options{.heads = heads_,
                                   .dropout = dropout_mask(tape, dropout_),
                                   .key_bias = merger != nullptr ? merger->key_bias() : Tensor{},
                                   .causal = context.causal};
    if (auto* maps = tape.attention_maps()) {
      const Tensor weights = ops.attention_weights(qkv, options);
      maps->push_back(merger != nullptr ? merger->unmerge_weights(weights) : weights);
    }
    if (merger != nullptr) merger->match(qkv, heads_);

    const Attended attended = ops.attention(qkv, options);
    tape.save(Saved{qkv, queries_apart, attended, options, rope});
    if (!norm_) return proj_.forward(attended.y, tape);
    const Tokens widened{ops.convert(attended.y, activation_type())};
    return proj_.forward(norm_->forward(widened, tape, attended.y.dtype()).y, tape);
  }

  /// On the device of the tokens `x`, which it must fit.
  Rope fitted(Rope rope, const Tensor& x) const {
    if (!rope.table.defined()) return rope;
    const Shape expected{x.dim(1) - rope.prefix, embed_dim_ / heads_};
    require(rope.table.shape() == expected, "MultiHeadAttention: these tokens need a RoPE table ",
            expected, ", not ", rope.table.shape());
    rope.table = rope.table.to(x.device());
    return rope;
  }

  Index heads_;
  float dropout_;
  Linear qkv_;
  Linear proj_;
  std::optional<LayerNorm> norm_;
  Index embed_dim_ = proj_.in_features();
};

}  // namespace vit
