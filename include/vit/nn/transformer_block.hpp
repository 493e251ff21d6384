#pragma once

#include <optional>

#include "vit/nn/attention.hpp"
#include "vit/nn/layer_norm.hpp"
#include "vit/nn/layer_scale.hpp"
#include "vit/nn/mlp.hpp"

namespace vit {

/// The MLP's width for a ratio, rounded down as timm does.
inline Index mlp_width(Index embed_dim, double mlp_ratio) {
  const double width = static_cast<double>(embed_dim) * mlp_ratio;
  require(width >= 1 && width < 0x1p31, "TransformerBlock: embed_dim ", embed_dim,
          " times mlp_ratio ", mlp_ratio, " is no usable width");
  return static_cast<Index>(width);
}

struct BlockOptions {
  Index mlp_dim = 0;     ///< the MLP's width; 0 takes it from the ratio
  double drop_path = 0;  ///< stochastic depth: the chance that a sample skips a branch
  double layer_norm_eps = LayerNorm::kDefaultEps;
  double layer_scale = 0;  ///< the first value of each branch's LayerScale; 0 for none
  Activation activation = Activation::gelu;
  bool gated_mlp = false;       ///< see `MlpOptions`
  bool mlp_norm = false;        ///< a LayerNorm after the gate
  bool attention_norm = false;  ///< a LayerNorm before attention's projection

  std::optional<double> eps_if(bool has_norm) const {
    return has_norm ? std::optional(layer_norm_eps) : std::nullopt;
  }
};

/// A pre-norm block over [B, N, D]: x += attention(norm1(x)), then x += mlp(norm2(x)).
class TransformerBlock : public PerSampleLayer {
 public:
  TransformerBlock(Index embed_dim, Index num_heads, double mlp_ratio = 4, double dropout = 0,
                   const BlockOptions& options = {})
      : dropout_(expect_rate("TransformerBlock", "dropout", dropout)),
        drop_path_(expect_rate("TransformerBlock", "drop_path", options.drop_path)),
        norm1_(expect_positive("TransformerBlock", "embed_dim", embed_dim), options.layer_norm_eps),
        attention_(embed_dim, num_heads, dropout, options.eps_if(options.attention_norm)),
        norm2_(embed_dim, options.layer_norm_eps),
        mlp_(embed_dim, options.mlp_dim != 0 ? options.mlp_dim : mlp_width(embed_dim, mlp_ratio),
             dropout, false,
             {options.activation, options.gated_mlp, options.eps_if(options.mlp_norm)}) {
    if (options.layer_scale == 0) return;
    attention_scale_.emplace(embed_dim, options.layer_scale);
    mlp_scale_.emplace(embed_dim, options.layer_scale);
  }

  void set_dropout(double dropout, double drop_path) {
    dropout_ = expect_rate("TransformerBlock", "dropout", dropout);
    drop_path_ = expect_rate("TransformerBlock", "drop_path", drop_path);
    attention_.set_dropout(dropout);
    mlp_.set_dropout(dropout);
  }

  MultiHeadAttention& attention() { return attention_; }
  Mlp& mlp() { return mlp_; }

  using Layer::forward;

  /// The block as a link in a chain. If `num_queries` is less than the tokens, it may leave out all
  /// but that many first ones, and compute nothing for the others. The context's `merger`
  /// merges tokens between attention and the MLP.
  Tokens forward(const Tokens& input, Index num_queries, Tape& tape,
                 const AttentionContext& context = {}) const {
    if (!takes_as_is(input.x)) {
      return {run_forward(input.sum(), tape,
                          [&](const Tensor& x) { return transform_all(x, tape, context); })};
    }
    Tokens output;
    run_forward(input.x, tape, [&](const Tensor& /*x*/) {
      output = transform(input, num_queries, tape, context);
      return output.x.borrowed();
    });
    return output;
  }

  using Layer::flops;

  /// With so many queries, of which `merges` are merged away before the MLP.
  double flops(Index tokens, Index num_queries, Index merges) const {
    return attention_.flops(tokens, num_queries) + mlp_.flops(num_queries - merges);
  }

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    return transform_all(x, tape, {});
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const auto saved = tape.restore<Saved>();

    Tensor d_branch = masked(dy, saved.mlp_mask);
    if (mlp_scale_) d_branch = mlp_scale_->backward(d_branch, tape);
    const Tensor d_middle = norm2_.backward(mlp_.backward(d_branch, tape), dy, tape);

    d_branch = masked(d_middle, saved.attention_mask);
    if (attention_scale_) d_branch = attention_scale_->backward(d_branch, tape);
    d_branch = attention_.backward(d_branch, tape);
    if (!saved.drops_tokens) return norm1_.backward(d_branch, d_middle, tape);
    Tensor dx = norm1_.backward(d_branch, tape);
    dx.backend().add_to_first_tokens(dx, d_middle);
    return dx;
  }

  void list_members(const Members& members) override {
    members.add("norm1", norm1_);
    members.add("attn", attention_);
    if (attention_scale_) members.add("ls1", *attention_scale_);
    members.add("norm2", norm2_);
    members.add("mlp", mlp_);
    if (mlp_scale_) members.add("ls2", *mlp_scale_);
  }

 private:
  struct Saved {
    DropoutMask attention_mask;
    DropoutMask mlp_mask;
    bool drops_tokens;
  };

  Tensor transform_all(const Tensor& x, Tape& tape, const AttentionContext& context) const {
    expect_tokens("TransformerBlock", x, attention_.embed_dim());
    return transform({x}, x.dim(1), tape, context).sum();
  }

  Tokens transform(const Tokens& input, Index num_queries, Tape& tape,
                   const AttentionContext& context) const {
    const Normalized first = norm1_.forward(input, tape, attention_.operand_type());
    Tensor branch = attention_.forward(first.y, num_queries, tape, context);
    if (attention_scale_) branch = attention_scale_->forward(branch, tape);
    const bool drops_tokens = branch.dim(1) < input.count();
    Tensor x = drops_tokens ? branch.backend().first_tokens(first.sum, branch.dim(1)) : first.sum;
    const DropoutMask attention_mask = dropout_mask(tape, dropout_, drop_path_);
    Tokens middle{std::move(x), std::move(branch), attention_mask};
    if (context.merger != nullptr) middle = context.merger->merge(std::move(middle));

    Normalized second = norm2_.forward(std::exchange(middle, {}), tape, mlp_.operand_type());
    branch = mlp_.forward(second.y, tape);
    if (mlp_scale_) branch = mlp_scale_->forward(branch, tape);
    const DropoutMask mlp_mask = dropout_mask(tape, dropout_, drop_path_);

    tape.save(Saved{attention_mask, mlp_mask, drops_tokens});
    return {std::move(second.sum), std::move(branch), mlp_mask};
  }

  float dropout_;
  float drop_path_;
  LayerNorm norm1_;
  MultiHeadAttention attention_;
  LayerNorm norm2_;
  Mlp mlp_;
  std::optional<LayerScale> attention_scale_;
  std::optional<LayerScale> mlp_scale_;
};

}  // namespace vit
