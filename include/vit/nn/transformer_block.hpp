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
};

/// A pre-norm block over [B, N, D]: x += attention(norm1(x)), then x += mlp(norm2(x)).
class TransformerBlock : public PerSampleLayer {
 public:
  TransformerBlock(Index embed_dim, Index num_heads, double mlp_ratio = 4, double dropout = 0,
                   const BlockOptions& options = {})
      : dropout_(expect_rate("TransformerBlock", "dropout", dropout)),
        drop_path_(expect_rate("TransformerBlock", "drop_path", options.drop_path)),
        norm1_(expect_positive("TransformerBlock", "embed_dim", embed_dim), options.layer_norm_eps),
        attention_(embed_dim, num_heads, dropout),
        norm2_(embed_dim, options.layer_norm_eps),
        mlp_(embed_dim, options.mlp_dim != 0 ? options.mlp_dim : mlp_width(embed_dim, mlp_ratio),
             dropout) {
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

  /// The block as a link in a chain: it adds up its input, and leaves its own last sum to the next
  /// LayerNorm. Only the first `outputs` tokens come out, and nothing is computed for the others.
  PendingSum advance(const PendingSum& input, Index outputs, Tape& tape) const {
    const Normalized first = norm1_.add_and_normalize(input, tape);
    const Tensor attended =
        scaled(attention_scale_, attention_.attend(first.y, outputs, tape), tape);
    const Tensor x = outputs == first.sum.dim(1)
                         ? first.sum
                         : first.sum.backend().first_tokens(first.sum, outputs);
    const DropoutMask attention_mask = dropout_mask(tape, dropout_, drop_path_);
    const Normalized second = norm2_.add_and_normalize({x, attended, attention_mask}, tape);
    const Tensor branch = scaled(mlp_scale_, mlp_.branch(second.y, tape), tape);
    const DropoutMask mlp_mask = dropout_mask(tape, dropout_, drop_path_);
    tape.save(attention_mask, mlp_mask);
    return {second.sum, branch, mlp_mask};
  }

  /// From the gradient of the output's sum to that of the input's.
  Tensor advance_backward(const Tensor& dy, Tape& tape) {
    const auto mlp_mask = tape.restore<DropoutMask>();
    const auto attention_mask = tape.restore<DropoutMask>();
    const Tensor d_second =
        mlp_.branch_backward(scaled_backward(mlp_scale_, masked(dy, mlp_mask), tape), tape);
    const Tensor d_middle = norm2_.add_and_normalize_backward(d_second, dy, tape);
    const Tensor d_first = attention_.attend_backward(
        scaled_backward(attention_scale_, masked(d_middle, attention_mask), tape), tape);
    if (d_first.shape() == d_middle.shape())
      return norm1_.add_and_normalize_backward(d_first, d_middle, tape);
    Tensor dx = norm1_.add_and_normalize_backward(d_first, {}, tape);
    dx.backend().add_to_first_tokens(dx, d_middle);
    return dx;
  }

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    expect_tokens("TransformerBlock", x, attention_.embed_dim());
    return added_up(advance({x}, x.dim(1), tape));
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override { return advance_backward(dy, tape); }

  void list_members(const Members& members) override {
    members.add("norm1", norm1_);
    members.add("attn", attention_);
    if (attention_scale_) members.add("ls1", *attention_scale_);
    members.add("norm2", norm2_);
    members.add("mlp", mlp_);
    if (mlp_scale_) members.add("ls2", *mlp_scale_);
  }

 private:
  static Tensor scaled(const std::optional<LayerScale>& scale, const Tensor& x, Tape& tape) {
    return scale ? scale->forward(x, tape) : x;
  }

  static Tensor scaled_backward(std::optional<LayerScale>& scale, const Tensor& dy, Tape& tape) {
    return scale ? scale->backward(dy, tape) : dy;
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
