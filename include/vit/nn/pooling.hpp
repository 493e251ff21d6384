/// From a sequence of tokens to one vector a sample.
#pragma once

#include "vit/nn/checks.hpp"
#include "vit/nn/layer.hpp"

namespace vit {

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
