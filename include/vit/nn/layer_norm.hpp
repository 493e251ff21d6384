#pragma once

#include "vit/nn/checks.hpp"
#include "vit/nn/layer.hpp"

namespace vit {

/// Brings each row of [..., width] to mean 0 and variance 1, then scales and shifts it.
class LayerNorm : public PerSampleLayer {
 public:
  static constexpr double kDefaultEps = 1e-6;

  explicit LayerNorm(Index width, double eps = kDefaultEps)
      : weight_(Tensor::full({expect_positive("LayerNorm", "width", width)}, 1)),
        bias_(Tensor::zeros({width})),
        eps_(static_cast<float>(eps)) {
    require(eps_ > 0, "LayerNorm: eps must be positive, not ", eps);
  }

  const Parameter& weight() const { return weight_; }
  const Parameter& bias() const { return bias_; }

  /// Adds a residual branch and normalises the sum, in one pass.
  Normalized add_and_normalize(const PendingSum& input, Tape& tape) const {
    expect_last_dim("LayerNorm", input.x, weight_.value().size());
    Normalized out = input.x.backend().layer_norm(input, weight_, bias_, eps_);
    tape.save(out.sum, out.statistics);
    return out;
  }

  /// The gradient of the sum. `bypass` is what reaches it past the norm, if anything does.
  Tensor add_and_normalize_backward(const Tensor& dy, const Tensor& bypass, Tape& tape) {
    const Tensor statistics = tape.restore();
    const Tensor sum = tape.restore();
    return dy.backend().layer_norm_backward(dy, bypass, sum, statistics, weight_,
                                            {weight_.grad(), bias_.grad()});
  }

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    return add_and_normalize({x}, tape).y;
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    return add_and_normalize_backward(dy, {}, tape);
  }

  void list_members(const Members& members) override {
    members.add("weight", weight_);
    members.add("bias", bias_);
  }

 private:
  Parameter weight_;
  Parameter bias_;
  float eps_;
};

}  // namespace vit
