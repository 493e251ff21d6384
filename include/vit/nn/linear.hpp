#pragma once

#include <concepts>
#include <memory>
#include <optional>

#include "vit/nn/dropout.hpp"
#include "vit/nn/init.hpp"
#include "vit/nn/lora_adapter.hpp"

namespace vit {

struct LinearOptions {
  std::optional<Range> outputs{};  ///< compute only these; a wrapped layer cannot
  bool input_gradient = true;      ///< false if backward need not return one
  bool keeps_type = false;         ///< y is another operand, so it has the type of x
};

/// y = x Wᵀ + b, from [..., in] to [..., out]. Every projection of a model is one of these.
class Linear : public PerSampleLayer {
 public:
  Linear(Index in_features, Index out_features)
      : Linear(Shape{expect_positive("Linear", "out_features", out_features),
                     expect_positive("Linear", "in_features", in_features)},
               true) {}

  /// A weight [out, ...] of more dimensions is read as [out, in].
  Linear(const Shape& weight_shape, bool has_bias) : weight_(truncated_normal(weight_shape)) {
    if (has_bias) bias_.emplace(constant({weight_shape[0]}, 0));
  }

  Index in_features() const { return weight_.shape().elements() / out_features(); }
  Index out_features() const { return weight_.shape()[0]; }
  const Parameter& weight() const { return weight_; }
  const Parameter& bias() const {
    if (!bias_) fail("Linear: this layer has no bias");
    return *bias_;
  }

  /// Puts `make(base)` in this layer's place, where `base` is a `Linear` with its weights, and
  /// returns it. It must keep the shapes, and list `base` among its members.
  template <std::invocable<Linear> Make>
  auto& wrap(const Make& make) {
    Linear base(weight_, bias_, wrapper_);
    base.lora_ = lora_;
    if (!wrapper_) base.set_precisions({precision()});  // so that the weight keeps its form
    adopt(base);
    auto wrapper = std::make_shared<std::invoke_result_t<Make, Linear>>(make(std::move(base)));
    adopt(*wrapper);
    wrapper_ = wrapper;
    lora_.reset();
    note_change();
    return *wrapper;
  }
  bool is_wrapped() const { return wrapper_ != nullptr; }

  /// Freezes the weight and the bias, and trains an adapter in their place.
  void add_lora(const LoraOptions& options = {}) {
    expect_room_for(options);
    lora_.emplace(in_features(), out_features(), options);
    for (const Parameter& own : {lora_->a, lora_->b}) own.to(device());
    weight_.freeze();
    if (bias_) bias_->freeze();
    weight_.expect_optimizer_for(lora_->b);
    note_change();
  }
  const std::optional<LoraAdapter>& lora() const { return lora_; }

  /// Throws if `add_lora` would.
  void expect_room_for(const LoraOptions& options) const {
    require(!wrapper_, "add_lora: a wrapped layer cannot take an adapter");
    require(!lora_, "add_lora: there is an adapter already; call merge_lora first");
    LoraAdapter::checked(options, std::min(in_features(), out_features()));
  }

  /// The weight, plus its adapter's update if it has one.
  Tensor merged_weight() const {
    return lora_ ? merged(all_outputs(), DType::f32) : weight_.value();
  }

  void merge_lora() {
    if (!lora_) return;
    weight_.replace(merged_weight());
    lora_.reset();
    note_change();
  }

  /// Starts again from zeros, with no wrapper or adapter. The parameters stay the handles that an
  /// optimizer holds.
  void reset(Index in_features, Index out_features) {
    wrapper_ = nullptr;
    lora_.reset();
    weight_.replace(Tensor::zeros({out_features, in_features}));
    bias().replace(Tensor::zeros({out_features}));
    unfreeze();
  }

  /// The type in which the GEMM reads x with no conversion. The layer takes that too.
  DType operand_type() const {
    return wrapper_ ? activation_type() : device().driver().operand_type(weight_.precision());
  }

  using Layer::forward;

  Tensor forward(const Tensor& x, const LinearOptions& options, Tape& tape) const {
    require(!options.outputs || !is_wrapped(), "Linear: a wrapped layer computes all its outputs");
    return run_forward(x, tape, [&](const Tensor& input) { return project(input, options, tape); });
  }

  /// epilogue(x Wᵀ + b), and its derivative for `backward_through`.
  Activated forward(const Tensor& x, Epilogue epilogue, Tape& tape) const {
    epilogue.inference = tape.is_inference();
    const Backend& ops = device().backend();
    if (!fuses(x)) {
      const auto [y, derivative] =
          ops.activate(forward(x, tape), epilogue.activation, tape.records());
      return {masked(y, epilogue.dropout),
              tape.records() ? masked(derivative, epilogue.dropout) : Tensor{}};
    }
    Activated out;
    run_forward(x, tape, [&](const Tensor& input) {
      expect_last_dim("Linear", input, in_features(), operand_type());
      tape.save(Saved{.x = input});
      out = ops.linear_activation(input, operand({}, reuses_weight(tape)).weight, bias(), epilogue,
                                  tape.records());
      return out.y.borrowed();
    });
    return out;
  }

  /// Backward through this layer and then `first`, whose epilogue made its input. The GEMM here
  /// multiplies by the epilogue's derivative, and sums the gradient of `first`'s bias.
  Tensor backward_through(Linear& first, const Tensor& derivative, const Tensor& dy, Tape& tape) {
    if (!fuses(dy) || !first.fuses(dy))
      return first.backward(dy.backend().multiply(backward(dy, tape), derivative), tape);
    const InputGradient through{.derivative = derivative, .bias = tape.gradient(first.bias())};
    const Tensor dz = run_backward(
        dy, tape, [&](const Tensor& d) { return project_backward(d, through, true, tape); });
    return first.run_backward(
        dz, tape, [&](const Tensor& d) { return first.project_backward(d, {}, false, tape); });
  }

  std::string settings() const override { return wrapper_ ? "a wrapper" : ""; }
  double flops(Index tokens) const override {
    return wrapper_
               ? Layer::flops(tokens)
               : 2 * static_cast<double>(tokens) * static_cast<double>(weight_.shape().elements());
  }

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override { return project(x, {}, tape); }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    return wrapper_ ? wrapper_->backward(dy, tape) : project_backward(dy, {}, true, tape);
  }

  void list_members(const Members& members) override {
    if (wrapper_) return members.add("", *wrapper_);
    members.add("weight", weight_);
    if (bias_) members.add("bias", *bias_);
    if (!lora_) return;
    members.add(LoraAdapter::kNameOfA, lora_->a);
    members.add(LoraAdapter::kNameOfB, lora_->b);
  }

  void on_precision() override {
    if (wrapper_) return;
    weight_.set_precision(precision());
    if (bias_ && !device().is_host()) bias_->set_precision(precision());  // cuBLASLt wants it so
  }

 private:
  struct Saved {
    Tensor x;
    LinearOptions options{};
  };

  struct Operand {
    Weight weight;
    Tensor merged{};  // what `weight` borrows, if there is an adapter
  };

  Linear(const Parameter& weight, std::optional<Parameter> bias, std::shared_ptr<Layer> wrapper)
      : weight_(weight), bias_(std::move(bias)), wrapper_(std::move(wrapper)) {}

  bool fuses(const Tensor& x) const {
    return !wrapper_ && bias_ &&
           (takes_as_is(x) || (x.device() == device() && x.dtype() == operand_type()));
  }

  /// The part of a bias or a gradient that belongs to the wanted outputs.
  static Tensor rows_of(const Tensor& all, const LinearOptions& options) {
    if (!all.defined()) return {};
    return options.outputs ? all.slice(options.outputs->begin, options.outputs->end)
                           : all.borrowed();
  }

  Range all_outputs() const { return {0, out_features()}; }

  /// Whether a low-precision copy of the weight would serve more than one step.
  bool reuses_weight(const Tape& tape) const { return tape.is_inference() || !weight_.trainable(); }

  Tensor merged(Range rows, DType dtype) const {
    const Tensor own = weight_.value().borrowed().slice(rows.begin, rows.end);
    return own.backend().lora_merge(own, lora_->update(rows), dtype);
  }

  /// An adapter is merged anew for each GEMM. That costs about as much as `rank` more tokens, keeps
  /// every fusion, and leaves no second copy of the model in memory.
  Operand operand(const LinearOptions& options, bool reused) const {
    const Range rows = options.outputs.value_or(all_outputs());
    if (!lora_) {
      return {options.outputs ? weight_.operand(reused).slice(rows.begin, rows.end)
                              : weight_.operand(reused)};
    }
    const DType precision = weight_.precision();
    const Tensor values = merged(rows, precision == DType::bf16 ? precision : DType::f32);
    return {{values, precision}, values};
  }

  Tensor project(const Tensor& x, const LinearOptions& options, Tape& tape) const {
    expect_last_dim("Linear", x, in_features(), operand_type());
    if (wrapper_) {
      Tensor y = wrapper_->forward(x, tape);
      require(y.shape() == x.shape().with(-1, out_features()) && y.dtype() == x.dtype(),
              "Linear: its wrapper must give ", x.dtype(), ' ', x.shape().with(-1, out_features()),
              ", not ", y.dtype(), ' ', y.shape());
      return y;
    }
    tape.save(Saved{x, options});
    const bool reused = reuses_weight(tape);
    const Tensor bias = bias_ ? bias_->bias_for(activation_type(), tape.is_inference()) : Tensor{};
    return x.backend().linear_as(x, operand(options, reused).weight, rows_of(bias, options),
                                 options.keeps_type ? x.dtype() : activation_type());
  }

  /// dW += dyᵀ x, db += Σ dy, and dx = dy W.
  Tensor project_backward(const Tensor& dy, InputGradient input, bool sum_bias, Tape& tape) const {
    const auto [x, options] = tape.restore<Saved>();
    input.wanted = options.input_gradient;
    if (lora_ && (lora_->a.trainable() || lora_->b.trainable())) {
      dy.backend().lora_backward(
          {tape.gradient(lora_->a), rows_of(tape.gradient(lora_->b), options)}, dy, x,
          lora_->update(options.outputs.value_or(all_outputs())), weight_.precision());
    }
    return dy.backend().linear_backward(
        dy, x, operand(options, false).weight,
        {rows_of(tape.gradient(weight_), options),
         bias_ && sum_bias ? rows_of(tape.gradient(*bias_), options) : Tensor{}, input});
  }

  Parameter weight_;               // [out, in]
  std::optional<Parameter> bias_;  // [out]
  std::optional<LoraAdapter> lora_;
  std::shared_ptr<Layer> wrapper_;
};

/// The type for the activations into and between two projections, if they agree on one.
inline std::optional<DType> shared_operand_type(const Linear& first, const Linear& second) {
  const DType type = first.operand_type();
  const bool agree = type == second.operand_type() && first.device() == second.device();
  return agree && first.device().is_host() ? std::optional(type) : std::nullopt;
}

}  // namespace vit
