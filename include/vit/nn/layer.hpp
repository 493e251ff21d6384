#pragma once

#include <string>
#include <string_view>
#include <unordered_set>

#include "vit/core/backend.hpp"
#include "vit/core/function_ref.hpp"
#include "vit/nn/parameter.hpp"
#include "vit/nn/tape.hpp"

namespace vit {

/// What a layer lists its parameters and sublayers to. A sublayer with no name adds no prefix.
struct Members {
  FunctionRef<void(std::string_view, const Parameter&)> on_parameter;
  FunctionRef<void(std::string_view, Layer&)> on_layer;

  void add(std::string_view name, const Parameter& parameter) const {
    on_parameter(name, parameter);
  }
  void add(std::string_view name, Layer& layer) const { on_layer(name, layer); }
};

/// A function with parameters and a written derivative. To make one, override `on_forward`,
/// `on_backward` and, if it has parameters or sublayers, `list_members`.
class Layer {
 public:
  Layer() = default;
  virtual ~Layer() = default;
  Layer(Layer&&) = default;  // and no copies: they would share their parameters
  Layer& operator=(Layer&&) = default;

  /// Inference: no dropout, nothing saved. Many threads may call it at once.
  Tensor forward(const Tensor& x) const {
    Tape tape = Tape::inference();
    return forward(x, tape);
  }

  Tensor forward(const Tensor& x, Tape& tape) const {
    require(x.size() > 0, "forward: the input is empty; its shape is ", x.shape());
    if (x.device() != device_) return forward(x.to(device_), tape);
    require(precision_ != DType::i8 || !tape.records(),
            "forward: int8 is for inference; train in fp32 or bf16");
    const bool narrows = activations_ != DType::f32 && x.dtype() == DType::f32;
    const Tensor narrowed = narrows ? as_type(x, activations_) : Tensor{};
    const Tensor& input = narrows ? narrowed : x;
    const std::size_t items_before = tape.begin_call(input);
    Tensor y = on_forward(input, tape);
    if (narrows) y = as_type(y, DType::f32);
    tape.end_call({this, y.shape(), y.dtype(), x.dtype(), items_before});
    return y;
  }

  /// Adds to the parameters' gradients, and returns the gradient of the input.
  Tensor backward(const Tensor& dy, Tape& tape) {
    const auto& calls = tape.stack<Tape::Call>();
    require(
        !calls.empty() && calls.back().layer == this,
        "backward: the last forward on this tape was not this layer's, or has had its backward");
    require(dy.defined() && dy.shape() == calls.back().output,
            "backward: the gradient has the shape ", dy.shape(), " but the output had ",
            calls.back().output);
    require(dy.dtype() == calls.back().output_type, "backward: the gradient is ", dy.dtype(),
            ", not ", calls.back().output_type);
    const auto call = tape.restore<Tape::Call>();
    const std::size_t items_before = call.items_before;
    const std::size_t saved = tape.items() - items_before;
    Tensor dx = on_backward(
        activations_ == DType::f32 ? dy.to(device_) : as_type(dy.to(device_), activations_), tape);
    require(tape.items() == items_before, "backward: a layer's forward saved ", saved,
            " items on the tape, but its backward restored ", saved + items_before - tape.items());
    if (dx.defined() && dx.dtype() != call.input_type) return as_type(dx, call.input_type);
    return dx;
  }

  /// All parameters, with their names, each once.
  Parameters parameters() const {
    Parameters found;
    std::unordered_set<const void*> seen;
    listable().collect("", found, seen);
    return found;
  }

  /// Switches dropout on or off for passes with a tape. It starts on.
  void train(bool training = true) {
    training_ = training;
    list_members({[](std::string_view, const Parameter&) {},
                  [&](std::string_view, Layer& layer) { layer.train(training); }});
  }

  void eval() { train(false); }
  bool is_training() const { return training_; }

  /// A precision that the device lacks goes back to fp32.
  void to(Device device) {
    device_ = device;
    list_members({[&](std::string_view, const Parameter& parameter) { parameter.to(device); },
                  [&](std::string_view, Layer& layer) { layer.to(device); }});
    if (precision_ != DType::f32)
      set_precision(device.computes_in(precision_) ? precision_ : DType::f32);
  }

  Device device() const { return device_; }

  /// The precision of the matrix products inside this layer, on its present device: fp32, bf16 or,
  /// for inference, int8. It still takes and gives fp32, and so are its parameters and gradients.
  void set_precision(DType precision) {
    const std::string obstacle = device_.driver().obstacle_to(precision);
    require(obstacle.empty(), "set_precision: ", device_.description(), " cannot compute in ",
            precision, ": ", obstacle);
    precision_ = precision;
    activations_ = device_.driver().activation_type(precision);
    prepare_weights(precision);
  }

  /// Below fp32, products use copies of the weights. Call this after writing to `value()` yourself.
  void mark_changed() const {
    for (const Parameter& parameter : parameters()) parameter.mark_changed();
  }

  DType precision() const { return precision_; }

  void freeze() {
    for (const Parameter& parameter : parameters()) parameter.freeze();
  }

  void unfreeze() {
    for (const Parameter& parameter : parameters()) parameter.unfreeze();
  }

  /// True if no parameter is trainable.
  bool is_frozen() const {
    bool frozen = true;
    listable().list_members(
        {[&](std::string_view, const Parameter& parameter) {
           frozen = frozen && !parameter.trainable();
         },
         [&](std::string_view, Layer& layer) { frozen = frozen && layer.is_frozen(); }});
    return frozen;
  }

  /// True if no sample's output depends on another's, and a pass changes nothing but the tape and
  /// the gradients. The `Trainer` may then give each thread a slice of the batch.
  virtual bool keeps_samples_apart() const { return false; }

 protected:
  virtual Tensor on_forward(const Tensor& x, Tape& tape) const = 0;
  virtual Tensor on_backward(const Tensor& dy, Tape& tape) = 0;
  virtual void list_members(const Members& /*members*/) {}

  /// Calls `Parameter::prepare` on the weights that this layer and its sublayers multiply by.
  virtual void prepare_weights(DType precision) {
    list_members({[](std::string_view, const Parameter&) {},
                  [&](std::string_view, Layer& layer) {
                    layer.precision_ = layer.activations_ =
                        DType::f32;  // the outermost setting counts
                    layer.prepare_weights(precision);
                  }});
  }

  /// Changes when any parameter moves or is exchanged.
  std::uint64_t placement() const {
    std::uint64_t all = 0;
    const auto mix = [&](std::uint64_t one) { all = RandomKey{all}[one].bits; };
    listable().list_members(
        {[&](std::string_view, const Parameter& parameter) { mix(parameter.placement()); },
         [&](std::string_view, Layer& layer) { mix(layer.placement()); }});
    return all;
  }

  /// A mask for one dropout site. It drops nothing in inference or after `eval()`.
  DropoutMask dropout_mask(Tape& tape, float rate, float path_rate = 0) const {
    return training_ && !tape.is_inference() ? tape.next_mask(rate, path_rate) : DropoutMask{};
  }

  /// For a layer's other entry points: inference with `body` in place of `on_forward`.
  Tensor infer(const Tensor& x, FunctionRef<Tensor(const Tensor&, Tape&)> body) const {
    require(x.size() > 0, "forward: the input is empty; its shape is ", x.shape());
    Tape tape = Tape::inference();
    const Tensor input = x.to(device_);
    return as_type(body(x.dtype() == DType::f32 ? as_type(input, activations_) : input, tape),
                   DType::f32);
  }

 private:
  static Tensor as_type(const Tensor& x, DType dtype) {
    return x.dtype() == dtype ? x : x.backend().convert(x, dtype);
  }

  /// Listing changes nothing, but the one list also serves `train` and `to`.
  Layer& listable() const { return const_cast<Layer&>(*this); }

  void collect(const std::string& prefix, Parameters& found,
               std::unordered_set<const void*>& seen) {
    list_members({[&](std::string_view name, const Parameter& parameter) {
                    if (!seen.insert(parameter.identity()).second) return;
                    found.push_back(parameter.named(prefix + std::string(name)));
                  },
                  [&](std::string_view name, Layer& layer) {
                    layer.collect(name.empty() ? prefix : prefix + std::string(name) + '.', found,
                                  seen);
                  }});
  }

  Device device_ = Device::cpu();
  DType precision_ = DType::f32;
  DType activations_ = DType::f32;
  bool training_ = true;
};

/// The base of layers that keep samples apart, as all of a ViT's do.
class PerSampleLayer : public Layer {
 public:
  bool keeps_samples_apart() const override { return true; }
};

}  // namespace vit
