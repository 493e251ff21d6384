#pragma once

#include <span>
#include <tuple>
#include <type_traits>

#include "vit/core/op_types.hpp"
#include "vit/core/upsampling.hpp"

namespace vit {

/// If set, it gets each call of an op on any device, and must call `run` once. `flops` counts
/// matmuls only. Set it while no op runs.
inline constinit FunctionRef<void(const char* op, double flops, FunctionRef<void()> run)>
    op_observer;

template <class Signature>
class Op;

/// One op of a `Backend`, to which the back end assigns its function. An op that returns nothing
/// writes to its first argument, and a call marks that as written, since it may be a parameter.
template <class Result, class... Args>
class Op<Result(Args...)> {
 public:
  using Flops = double (*)(const Args&...);
  using Check = void (*)(const Args&...);  ///< refuses arguments that no back end implements
  explicit constexpr Op(const char* name, Flops flops = nullptr, Check check = nullptr)
      : name_(name), flops_(flops), check_(check) {}

  Op& operator=(Result (*run)(Args...)) {
    run_ = run;
    return *this;
  }

  Result operator()(Args... args) const {
    if (run_ == nullptr) fail("this device's back end has no op '", name_, "'");
    if (check_ != nullptr) check_(args...);
    if constexpr (std::is_void_v<Result>) std::get<0>(std::tie(args...)).mark_written();
    return op_observer ? observed(args...) : run_(args...);
  }

 private:
  Result observed(Args... args) const {
    const double flops = flops_ != nullptr ? flops_(args...) : 0;
    if constexpr (std::is_void_v<Result>) {
      op_observer(name_, flops, [&] { run_(args...); });
    } else {
      Result result;
      op_observer(name_, flops, [&] { result = run_(args...); });
      return result;
    }
  }

  const char* name_;
  Flops flops_;
  Check check_;
  Result (*run_)(Args...) = nullptr;
};

/// A device's arithmetic: a few coarse ops. Layers check shapes and then call these, which do not.
/// Gradients of parameters are added to what is there.
/// Activations have the driver's `activation_type`, and those that only GEMMs and attention read
/// its `operand_type`. Parameters, statistics and logits are fp32. B is the batch, N the tokens, Q
/// the queries, D the width.
struct Backend {
  using In = const Tensor&;
  using Out = const Tensor&;  ///< its elements are written

  /// A copy of a weight in a form of the back end's own, for GEMMs in low precision.
  Op<Tensor(In weight, DType precision)> prepare_weight{"prepare_weight"};
  /// The fp32 weight of this shape that a prepared one stands for.
  Op<Tensor(In prepared, DType precision, const Shape&)> restore_weight{"restore_weight"};
  /// To the portable int8 form, and from it to the prepared one. An int8 weight keeps its bytes.
  Op<QuantizedWeight(const Weight&)> quantize_weight{"quantize_weight"};
  Op<Tensor(const QuantizedWeight&)> prepare_quantized{"prepare_quantized"};
  /// y [..., out] = x [..., in] · weightᵀ + bias.
  Op<Tensor(In x, const Weight&, In bias, DType y_type)> linear_as{"linear", linear_flops};
  Tensor linear(In x, const Weight& weight, In bias) const {
    return linear_as(x, weight, bias, x.dtype());
  }
  /// dropout(activation(linear(x))).
  Op<Activated(In x, const Weight&, In bias, const Epilogue&, bool keep_derivative)>
      linear_activation{"linear_activation", linear_flops};
  /// Returns dx.
  Op<Tensor(In dy, In x, const Weight&, const LinearGradients&)> linear_backward{
      "linear_backward", linear_backward_flops};
  /// weight + update, in this type.
  Op<Tensor(In weight, const LowRank& update, DType)> lora_merge{"lora_merge"};
  /// For a linear layer with that weight: dA += scale · (dy B)ᵀ x, and dB += scale · dyᵀ (x Aᵀ).
  Op<void(const LowRankGradients&, In dy, In x, const LowRank&, DType precision)> lora_backward{
      "lora_backward"};

  /// Adds the pending branch, and normalises the last dimension of the sum.
  Op<Normalized(const Tokens&, In weight, In bias, float eps, DType y_type)> layer_norm{
      "layer_norm"};
  /// Returns the gradient of `sum`: what comes through the norm, plus `bypass` if that is defined.
  Op<Tensor(In dy, In bypass, In sum, In statistics, In weight, const AffineGradients&)>
      layer_norm_backward{"layer_norm_backward"};

  /// dropout(softmax(scale · Q Kᵀ)) V for each head, with no Q×N matrix in memory.
  Op<Attended(const QkvViews&, const AttentionOptions&)> attention{"attention", attention_flops<2>,
                                                                   check_causal};
  /// Overwrites the columns of `gradients`, whose tensors no earlier op may still be reading.
  Op<void(const QkvViews& gradients, In dy, const QkvViews&, const Attended&,
          const AttentionOptions&)>
      attention_backward{"attention_backward", attention_flops<5>, check_backward};
  /// The softmax itself, [B, heads, Q, N], without dropout.
  Op<Tensor(const QkvViews&, const AttentionOptions&)> attention_weights{
      "attention_weights", attention_flops<1>, check_causal};
  /// Turns Q and K in place: a pair (a, b) becomes (a cos - b sin, a sin + b cos).
  /// The queries are the first Q of the N tokens. V is not used.
  Op<void(const QkvViews&, const Rope&)> rope{"rope"};

  /// [B, C, H, W] to [B, patches, C · patch · patch]. Pixels past the last patch are left out.
  Op<Tensor(In images, Index patch)> patchify{"patchify"};
  Op<Tensor(In patches, const Shape& images, Index patch)> unpatchify{"unpatchify"};

  /// [B, N - K, D] to [B, N, D]: puts the tokens `prefix` [1, K, D] first and adds the positions.
  /// Either may be undefined.
  Op<Tensor(In patches, In prefix, In positions)> embed_tokens{"embed_tokens"};
  /// Returns the gradient of the patches.
  Op<Tensor(In dy, Index prefix_tokens, Out prefix_gradient, Out positions_gradient)>
      embed_tokens_backward{"embed_tokens_backward"};

  /// [B, N, D] to [B, D] or [B, 2D].
  Op<Tensor(In x, const TokenMean&)> mean_tokens{"mean_tokens"};
  Op<Tensor(In dy, const Shape& x, const TokenMean&)> mean_tokens_backward{"mean_tokens_backward"};

  /// fp32 [B, N, C] to [B, C, H, W]: the patches' grid, resized bilinearly.
  Op<Tensor(In x, const Upsampling&)> upsample_tokens{"upsample_tokens"};
  Op<Tensor(In dy, const Upsampling&)> upsample_tokens_backward{"upsample_tokens_backward"};

  /// [B, N, D] to [B, count, D].
  Op<Tensor(In x, Index count)> first_tokens{"first_tokens"};
  /// x[:, :count] += first [B, count, D].
  Op<void(Out x, In first)> add_to_first_tokens{"add_to_first_tokens"};

  /// int32 [B, count]: for each sample of `batch`, a random permutation from the mask's key.
  Op<Tensor(In batch, Index count, const DropoutMask&)> shuffled_places{"shuffled_places"};
  /// [B, N, D] to the subset's tokens, and back with zeros for the others. Each is the other's
  /// backward.
  Op<Tensor(In x, const TokenSubset&)> gather_tokens{"gather_tokens"};
  Op<Tensor(In x, const TokenSubset&)> scatter_tokens{"scatter_tokens"};

  /// Each token's place after merging, int32 [B, N].
  Op<Tensor(const ColumnView& keys, const TokenMatching&)> match_tokens{"match_tokens"};
  /// [B, N, D] to [B, count, D]: at each place, the size-weighted mean of its tokens' x + branch.
  Op<Merged(In x, In branch, const TokenGroups&, In places, Index count)> merge_tokens{
      "merge_tokens"};
  /// [B, N, D] to [B, N₀, D]: each original token gets the merged one that it is in.
  Op<Tensor(In x, const TokenGroups&)> unmerge_tokens{"unmerge_tokens"};
  /// [B, heads, N, N] to [B, heads, N₀, N₀]. A merged key's tokens share its weight equally.
  Op<Tensor(In weights, const TokenGroups&)> unmerge_weights{"unmerge_weights"};

  Op<Activated(In x, Activation, bool keep_derivative)> activate{"activate"};
  /// [..., 2H] to [..., H]: the activation of the first half, times the second half.
  Op<Tensor(In x, Activation, DType y_type)> gate{"gate"};
  /// Returns dx, in the type of x.
  Op<Tensor(In dy, In x, Activation)> gate_backward{"gate_backward"};
  /// Samples lie along the first dimension. The op is its own backward.
  Op<Tensor(In x, const DropoutMask&)> dropout{"dropout"};
  Op<Tensor(In a, In b)> add{"add"};
  Op<Tensor(In a, In b)> multiply{"multiply"};
  Op<Tensor(In x, float factor)> scale{"scale"};
  /// total += x.
  Op<void(Out total, In x)> accumulate{"accumulate"};
  /// total (one element) += scale · the sum of x.
  Op<void(Out total, In x, float scale)> accumulate_sum{"accumulate_sum"};
  /// Between fp32 and a 16-bit float type. A tensor that has the type comes back as it is.
  Op<Tensor(In x, DType)> convert{"convert"};

  /// Each row of x [..., D] times `gain` [D].
  Op<Tensor(In x, In gain)> scale_columns{"scale_columns"};
  /// Returns dx.
  Op<Tensor(In dy, In x, In gain, Out gain_gradient)> scale_columns_backward{
      "scale_columns_backward"};

  /// Each row of x [..., D] divided by its Euclidean norm, or by 1e-12 if that is larger.
  Op<Tensor(In x)> l2_normalize{"l2_normalize"};
  Op<Tensor(In dy, In x)> l2_normalize_backward{"l2_normalize_backward"};

  /// Over the last dimension.
  Op<Tensor(In x)> softmax{"softmax"};
  Op<Tensor(In x)> argmax{"argmax"};
  /// Of logits [B, classes] or [B, classes, ...]. Losses are divided by `denominator`.
  Op<CrossEntropy(In logits, const ClassTargets&, In class_weights, float smoothing,
                  float denominator)>
      cross_entropy{"cross_entropy"};

  /// The Euclidean norm of all the tensors' elements together.
  Op<Tensor(std::span<const Tensor>)> norm{"norm"};
  Op<void(Out gradients, const Clip&)> clip{"clip"};
  /// `update` holds the floats of an `AdamUpdate`.
  /// Clips as it reads if `clip.norm` is defined. Does nothing if `guard` holds a NaN or infinity.
  Op<void(const AdamTensors&, In update, const Clip& clip, In guard)> adam{"adam"};

 private:
  template <class... Rest>
  static double linear_flops(In x, const Weight& weight, const Rest&... /*rest*/) {
    return 2 * static_cast<double>(x.size() * weight.rows.size());
  }
  static double linear_backward_flops(In /*dy*/, In x, const Weight& weight,
                                      const LinearGradients& to) {
    return ((to.weight.defined() ? 1 : 0) + (to.input.wanted ? 1 : 0)) * linear_flops(x, weight);
  }
  template <int kMatmuls, class... Rest>
  static double attention_flops(const QkvViews& qkv, const Rest&... /*rest*/) {
    return 2.0 * kMatmuls *
           static_cast<double>(qkv.batch() * qkv.queries() * qkv.keys() * qkv.width);
  }
  static void check_causal(const QkvViews& qkv, const AttentionOptions& options) {
    if (!options.causal) return;
    require(!options.dropout.active(), "attention: a causal mask cannot be combined with dropout");
    require(qkv.queries() == qkv.keys(),
            "attention: a causal mask needs a query for each key, not ", qkv.queries(), " for ",
            qkv.keys());
  }
  static void check_backward(const QkvViews& /*gradients*/, In /*dy*/, const QkvViews& /*qkv*/,
                             const Attended& /*forward*/, const AttentionOptions& options) {
    require(!options.key_bias.defined(), "attention_backward: a key bias is for inference");
    require(!options.causal, "attention_backward: a causal mask is for inference");
  }
};

inline Tensor Tokens::sum() const {
  if (!branch.defined()) return x;
  require(branch.shape() == x.shape(), "cannot add a branch ", branch.shape(), " to ", x.shape());
  const Backend& ops = x.backend();
  return ops.add(x, mask.active() ? ops.dropout(branch, mask) : branch);
}

}  // namespace vit
