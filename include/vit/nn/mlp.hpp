#pragma once

#include <optional>

#include "vit/nn/layer_norm.hpp"
#include "vit/nn/linear.hpp"

namespace vit {

struct MlpOptions {
  Activation activation = Activation::gelu;
  /// The first layer has twice the outputs, and the activated half multiplies the other half. With
  /// SiLU that is SwiGLU.
  bool gated = false;
  std::optional<double> norm_eps{};  ///< of a LayerNorm after the gate, as in EVA-02
};

/// Linear, activation, dropout, Linear, dropout: from [..., width] through `hidden` and back.
class Mlp : public PerSampleLayer {
 public:
  /// A block turns `drops_output` off, and applies that dropout as it adds the branch.
  Mlp(Index width, Index hidden, double dropout = 0, bool drops_output = true,
      const MlpOptions& options = {})
      : fc1_(expect_positive("Mlp", "width", width),
             (options.gated ? 2 : 1) * expect_positive("Mlp", "hidden", hidden)),
        fc2_(hidden, width),
        activation_(options.activation),
        gated_(options.gated),
        dropout_(expect_rate("Mlp", "dropout", dropout)),
        drops_output_(drops_output) {
    require(gated_ || !options.norm_eps, "Mlp: only a gated MLP can have a norm");
    if (options.norm_eps) norm_.emplace(hidden, *options.norm_eps);
  }

  Linear& fc1() { return fc1_; }
  Linear& fc2() { return fc2_; }
  std::optional<DType> operand_type() const { return shared_operand_type(fc1_, fc2_); }
  void set_dropout(double rate) { dropout_ = expect_rate("Mlp", "dropout", rate); }

  std::string settings() const override { return text("the activation ", activation_); }

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    expect_last_dim("Mlp", x, fc1_.in_features(), operand_type().value_or(DType::f32));
    const DropoutMask hidden_mask = dropout_mask(tape, dropout_);
    const auto [hidden, derivative] =
        gated_ ? Activated{gate(x, hidden_mask, tape)}
               : fc1_.forward(x, Epilogue{activation_, hidden_mask}, tape);
    const Tensor y = fc2_.forward(hidden, tape);
    const DropoutMask output_mask = drops_output_ ? dropout_mask(tape, dropout_) : DropoutMask{};
    tape.save(Saved{derivative, output_mask});
    return masked(y, output_mask);
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const auto saved = tape.restore<Saved>();
    const Tensor d_output = masked(dy, saved.output_mask);
    return gated_ ? gate_backward(fc2_.backward(d_output, tape), tape)
                  : fc2_.backward_through(fc1_, saved.derivative, d_output, tape);
  }

  void list_members(const Members& members) override {
    members.add("fc1", fc1_);
    if (norm_) members.add("norm", *norm_);
    members.add("fc2", fc2_);
  }

 private:
  struct Saved {
    Tensor derivative;  // [..., hidden], of the activation and its dropout
    DropoutMask output_mask;
  };

  struct SavedGate {
    Tensor halves;  // [..., 2 · hidden]
    DropoutMask mask;
  };

  Tensor gate(const Tensor& x, const DropoutMask& mask, Tape& tape) const {
    const Tensor halves = fc1_.forward(x, LinearOptions{.keeps_type = true}, tape);
    tape.save(SavedGate{halves, mask});
    const DType type = norm_ || mask.active() ? activation_type() : halves.dtype();
    const Tensor hidden = masked(halves.backend().gate(halves, activation_, type), mask);
    return norm_ ? norm_->forward(Tokens{hidden}, tape, halves.dtype()).y : hidden;
  }

  Tensor gate_backward(const Tensor& dy, Tape& tape) {
    const Tensor d_hidden = norm_ ? norm_->backward(dy, tape) : dy;
    const auto [halves, mask] = tape.restore<SavedGate>();
    return fc1_.backward(dy.backend().gate_backward(masked(d_hidden, mask), halves, activation_),
                         tape);
  }

  Linear fc1_;
  Linear fc2_;
  std::optional<LayerNorm> norm_;
  Activation activation_;
  bool gated_;
  float dropout_;
  bool drops_output_;
};

}  // namespace vit
