/// The class token's way into a sequence, and out of it.
#pragma once

#include "vit/nn/checks.hpp"
#include "vit/nn/init.hpp"
#include "vit/nn/layer.hpp"

namespace vit {

/// Puts a learned class token before the patches and adds a learned position table:
/// [B, patches, D] to [B, 1 + patches, D].
class TokenEmbedding : public PerSampleLayer {
 public:
  TokenEmbedding(Index num_patches, Index embed_dim)
      : class_token_(
            truncated_normal({1, 1, expect_positive("TokenEmbedding", "embed_dim", embed_dim)})),
        positions_(truncated_normal(
            {1, 1 + expect_positive("TokenEmbedding", "num_patches", num_patches), embed_dim})) {}

 protected:
  Tensor on_forward(const Tensor& x, Tape& /*tape*/) const override {
    const Shape& table = positions_.value().shape();
    expect_tokens("TokenEmbedding", x, table[2]);
    require(x.dim(1) + 1 == table[1], "TokenEmbedding: expected ", table[1] - 1, " patches, not ",
            x.dim(1));
    return x.backend().embed_tokens(x, class_token_, positions_);
  }

  Tensor on_backward(const Tensor& dy, Tape& /*tape*/) override {
    return dy.backend().embed_tokens_backward(dy, class_token_.grad(), positions_.grad());
  }

  void list_members(const Members& members) override {
    members.add("cls_token", class_token_);
    members.add("pos_embed", positions_);
  }

 private:
  Parameter class_token_;
  Parameter positions_;
};

/// Keeps the first token: [B, N, D] to [B, D].
class ClassTokenPooling : public PerSampleLayer {
 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    expect_floats("ClassTokenPooling", x);
    expect_tokens("ClassTokenPooling", x, x.dim(-1));
    tape.save(x.shape());
    return x.backend().first_tokens(x, 1).reshape({x.dim(0), x.dim(2)});
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const auto shape = tape.restore<Shape>();
    Tensor dx = Tensor::zeros(shape, dy.dtype(), dy.device());
    dy.backend().add_to_first_tokens(dx, dy.reshape(shape.with(1, 1)));
    return dx;
  }
};

}  // namespace vit
