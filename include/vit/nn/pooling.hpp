/// From a sequence of tokens to one vector a sample.
#pragma once

#include "vit/nn/checks.hpp"
#include "vit/nn/layer.hpp"

namespace vit {

/// The mean of some of the first tokens: [B, N, D] to [B, D].
inline Tensor pool_prefix(const Tensor& x, Range tokens) {
  const Tensor first = x.backend().first_tokens(x, tokens.end);
  if (tokens.end == 1) return first.reshape({x.dim(0), x.dim(2)});
  return x.backend().mean_tokens(first, {tokens.begin});
}

/// Adds to `dx` [B, N, D].
inline void pool_prefix_backward(const Tensor& dx, const Tensor& dy, Range tokens) {
  const Backend& ops = dy.backend();
  const Shape first = dx.shape().with(1, tokens.end);
  ops.add_to_first_tokens(dx, tokens.end == 1
                                  ? dy.reshape(first)
                                  : ops.mean_tokens_backward(dy, first, {tokens.begin}));
}

/// Keeps the first token, or averages the first `count`: [B, N, D] to [B, D].
class ClassTokenPooling : public PerSampleLayer {
 public:
  ClassTokenPooling() = default;
  explicit ClassTokenPooling(Index count)
      : tokens_{0, expect_positive("ClassTokenPooling", "count", count)} {}

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    expect_floats("ClassTokenPooling", x);
    expect_tokens("ClassTokenPooling", x, x.dim(-1));
    checked_index("ClassTokenPooling: the token", tokens_.end - 1, x.dim(1));
    tape.save(x.shape());
    return pool_prefix(x, tokens_);
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    Tensor dx = Tensor::zeros(tape.restore<Shape>(), dy.dtype(), dy.device());
    pool_prefix_backward(dx, dy, tokens_);
    return dx;
  }

 private:
  Range tokens_{0, 1};
};

/// Averages the patches' tokens: [B, N, D] to [B, D], or to [B, 2D] after the class token.
class MeanPooling : public PerSampleLayer {
 public:
  explicit MeanPooling(const TokenMean& mean = {}) : mean_(mean) {}

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    expect_floats("MeanPooling", x);
    expect_tokens("MeanPooling", x, x.dim(-1));
    checked_index("MeanPooling: the first token", mean_.first, x.dim(1));
    require(mean_.first > 0 || !mean_.after_class_token,
            "MeanPooling: the class token cannot be both kept and averaged");
    tape.save(x.shape());
    return x.backend().mean_tokens(x, mean_);
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    return dy.backend().mean_tokens_backward(dy, tape.restore<Shape>(), mean_);
  }

 private:
  TokenMean mean_;
};

}  // namespace vit
