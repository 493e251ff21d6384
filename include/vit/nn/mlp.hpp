#pragma once

#include "vit/nn/dropout.hpp"
#include "vit/nn/linear.hpp"

namespace vit {

/// Linear, GELU, dropout, Linear, dropout: from [..., width] through `hidden` and back.
class Mlp : public PerSampleLayer {
 public:
  Mlp(Index width, Index hidden, double dropout = 0)
      : fc1_(expect_positive("Mlp", "width", width), expect_positive("Mlp", "hidden", hidden)),
        fc2_(hidden, width),
        dropout_(expect_rate("Mlp", "dropout", dropout)) {}

  void set_dropout(double rate) { dropout_ = expect_rate("Mlp", "dropout", rate); }

  /// All but the last dropout, which a block applies as it adds the branch.
  Tensor branch(const Tensor& x, Tape& tape) const {
    expect_last_dim("Mlp", x, fc1_.in_features());
    const Backend& ops = x.backend();
    const auto [hidden, slope] = ops.linear_gelu(x, fc1_.weight(), fc1_.bias(),
                                                 dropout_mask(tape, dropout_), tape.records());
    tape.save(x, hidden, slope);
    return ops.linear(hidden, fc2_.weight(), fc2_.bias().value_for(x.dtype()));
  }

  Tensor branch_backward(const Tensor& dy, Tape& tape) {
    const Backend& ops = dy.backend();
    const Tensor slope = tape.restore();
    const Tensor dz = ops.linear_backward(dy, tape.restore(), fc2_.weight(), fc2_.gradients(),
                                          {.slope = slope, .bias = fc1_.bias().grad()});
    return ops.linear_backward(dz, tape.restore(), fc1_.weight(), {.weight = fc1_.weight().grad()});
  }

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    const Tensor y = branch(x, tape);
    const DropoutMask mask = dropout_mask(tape, dropout_);
    tape.save(mask);
    return masked(y, mask);
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    return branch_backward(masked(dy, tape.restore<DropoutMask>()), tape);
  }

  void list_members(const Members& members) override {
    members.add("fc1", fc1_);
    members.add("fc2", fc2_);
  }

 private:
  Linear fc1_;
  Linear fc2_;
  float dropout_;
};

}  // namespace vit
