#pragma once

#include <optional>

#include "vit/nn/checks.hpp"
#include "vit/nn/init.hpp"
#include "vit/nn/layer.hpp"

namespace vit {

struct TokenOptions {
  bool class_token = true;
  bool position_table = true;
};

/// Puts a learned class token and any register tokens before the patches, and adds a learned
/// position table: [B, patches, D] to [B, 1 + registers + patches, D].
class TokenEmbedding : public PerSampleLayer {
 public:
  TokenEmbedding(Index num_patches, Index embed_dim, Index registers = 0,
                 const TokenOptions& options = {})
      : width_(expect_positive("TokenEmbedding", "embed_dim", embed_dim)),
        prefix_tokens_((options.class_token ? 1 : 0) + registers) {
    expect_positive("TokenEmbedding", "num_patches", num_patches);
    if (options.class_token) class_token_.emplace(truncated_normal({1, 1, width_}));
    if (options.position_table)
      positions_.emplace(truncated_normal({1, prefix_tokens_ + num_patches, width_}));
    if (registers != 0) registers_.emplace(truncated_normal({1, registers, width_}));
  }

  const std::optional<Parameter>& positions() const { return positions_; }
  Index prefix_tokens() const { return prefix_tokens_; }

 protected:
  Tensor on_forward(const Tensor& x, Tape& /*tape*/) const override {
    expect_tokens("TokenEmbedding", x, width_);
    if (!positions_) return x.backend().embed_tokens(x, prefix(), {});
    const Index patches = positions_->shape()[1] - prefix_tokens_;
    require(x.dim(1) == patches, "TokenEmbedding: expected ", patches, " patches, not ", x.dim(1));
    return x.backend().embed_tokens(x, prefix(), *positions_);
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const Backend& ops = dy.backend();
    const auto gradient = [&](const std::optional<Parameter>& parameter) {
      return parameter && parameter->trainable() ? tape.gradient(*parameter).borrowed() : Tensor{};
    };
    const bool has_both = class_token_ && registers_;
    const Tensor d_prefix = has_both ? Tensor::zeros(prefix_shape(), DType::f32, device())
                                     : gradient(class_token_ ? class_token_ : registers_);
    Tensor dx = ops.embed_tokens_backward(dy, prefix_tokens_, d_prefix, gradient(positions_));
    if (!has_both) return dx;
    if (class_token_->trainable()) ops.accumulate(gradient(class_token_), class_part(d_prefix));
    if (registers_->trainable()) ops.accumulate(gradient(registers_), register_part(d_prefix));
    return dx;
  }

  void list_members(const Members& members) override {
    if (class_token_) members.add("cls_token", *class_token_);
    if (registers_) members.add("reg_token", *registers_);
    if (positions_) members.add("pos_embed", *positions_);
  }

 private:
  Shape prefix_shape() const { return {1, prefix_tokens_, width_}; }

  /// The learned tokens, if there are any.
  Tensor prefix() const {
    if (!registers_) return class_token_ ? class_token_->value().borrowed() : Tensor{};
    if (!class_token_) return registers_->value().borrowed();
    Tensor both = Tensor::empty(prefix_shape(), DType::f32, device());
    class_part(both).copy_from(*class_token_);
    register_part(both).copy_from(*registers_);
    return both;
  }

  static Tensor class_part(const Tensor& prefix) { return tokens_of(prefix, 0, 1); }
  static Tensor register_part(const Tensor& prefix) { return tokens_of(prefix, 1, prefix.dim(1)); }
  static Tensor tokens_of(const Tensor& prefix, Index begin, Index end) {
    return prefix.reshape({prefix.dim(1), prefix.dim(2)})
        .slice(begin, end)
        .reshape(prefix.shape().with(1, end - begin));
  }

  Index width_;
  Index prefix_tokens_;
  std::optional<Parameter> class_token_;
  std::optional<Parameter> positions_;
  std::optional<Parameter> registers_;
};

}  // namespace vit
