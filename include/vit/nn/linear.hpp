#pragma once

#include "vit/nn/checks.hpp"
#include "vit/nn/init.hpp"
#include "vit/nn/layer.hpp"

namespace vit {

/// y = x Wᵀ + b, from [..., in] to [..., out].
class Linear : public PerSampleLayer {
 public:
  Linear(Index in_features, Index out_features)
      : weight_(truncated_normal({expect_positive("Linear", "out_features", out_features),
                                  expect_positive("Linear", "in_features", in_features)})),
        bias_(Tensor::zeros({out_features})) {}

  Index in_features() const { return weight_.value().dim(1); }
  Index out_features() const { return weight_.value().dim(0); }
  const Parameter& weight() const { return weight_; }
  const Parameter& bias() const { return bias_; }
  AffineGradients gradients() const { return {weight_.grad(), bias_.grad()}; }

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    expect_last_dim("Linear", x, in_features());
    tape.save(x);
    return x.backend().linear(x, weight_, bias_.value_for(x.dtype()));
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const Tensor x = tape.restore();
    return x.backend().linear_backward(dy, x, weight_, gradients());
  }

  void list_members(const Members& members) override {
    members.add("weight", weight_);
    members.add("bias", bias_);
  }

  void prepare_weights(DType precision) override {
    weight_.prepare(precision);
    if (!device().is_host()) bias_.prepare(precision);
  }

 private:
  Parameter weight_;  // [out, in]
  Parameter bias_;    // [out]
};

}  // namespace vit
