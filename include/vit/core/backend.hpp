#pragma once

#include <span>

#include "vit/core/op_types.hpp"

namespace vit {

/// A device's arithmetic: a few coarse ops. Layers check shapes and then call these, which do not.
/// Gradients of parameters are added to what is there; everything else is returned new.
/// Activations may be bf16 where the device allows; parameters, statistics and logits are fp32.
/// B is the batch, N the tokens, Q the queries, D the width.
class Backend {
 public:
  virtual ~Backend() = default;

  /// A copy of a weight in a form of the back end's own, for products in a lower precision.
  virtual Tensor prepare_weight(const Tensor& weight, DType precision) const = 0;
  /// y [..., out] = x [..., in] · weightᵀ + bias.
  virtual Tensor linear(const Tensor& x, const Weight& weight, const Tensor& bias) const = 0;
  /// dropout(gelu(linear(x))).
  virtual Activated linear_gelu(const Tensor& x, const Weight& weight, const Tensor& bias,
                                const DropoutMask& mask, bool keep_slope) const = 0;
  /// Returns dx.
  virtual Tensor linear_backward(const Tensor& dy, const Tensor& x, const Weight& weight,
                                 const AffineGradients& gradients,
                                 const InputGradient& input = {}) const = 0;

  /// Adds up the input and normalises its last dimension.
  virtual Normalized layer_norm(const PendingSum& input, const Tensor& weight, const Tensor& bias,
                                float eps) const = 0;
  /// Returns the gradient of `sum`: what comes through the norm, plus `bypass` if that is defined.
  virtual Tensor layer_norm_backward(const Tensor& dy, const Tensor& bypass, const Tensor& sum,
                                     const Tensor& statistics, const Tensor& weight,
                                     const AffineGradients& gradients) const = 0;

  /// dropout(softmax(Q Kᵀ / √head size)) V for each head, with no Q×N matrix in memory.
  /// The mask numbers a weight (head · N + key) · N + query.
  virtual Attended attention(const Projections& qkv, Index heads,
                             const DropoutMask& mask) const = 0;
  virtual Projections attention_backward(const Tensor& dy, const Projections& qkv,
                                         const Attended& forward,
                                         const DropoutMask& mask) const = 0;
  /// The softmax itself, [B, heads, Q, N].
  virtual Tensor attention_weights(const Projections& qkv, Index heads) const = 0;

  /// [B, C, H, W] to [B, patches, C · patch · patch].
  virtual Tensor patchify(const Tensor& images, Index patch) const = 0;
  virtual Tensor unpatchify(const Tensor& patches, const Shape& images, Index patch) const = 0;

  /// [B, N - K, D] to [B, N, D]: puts the tokens `prefix` [1, K, D] first and adds the positions.
  virtual Tensor embed_tokens(const Tensor& patches, const Tensor& prefix,
                              const Tensor& positions) const = 0;
  /// Returns the gradient of the patches.
  virtual Tensor embed_tokens_backward(const Tensor& dy, Index prefix_tokens,
                                       const Tensor& prefix_gradient,
                                       const Tensor& positions_gradient) const = 0;

  /// [B, N, D] to [B, D] or [B, 2D].
  virtual Tensor mean_tokens(const Tensor& x, const TokenMean& mean) const = 0;
  virtual Tensor mean_tokens_backward(const Tensor& dy, const Shape& x,
                                      const TokenMean& mean) const = 0;

  /// [B, N, D] to [B, count, D].
  virtual Tensor first_tokens(const Tensor& x, Index count) const = 0;
  /// x[:, :count] += first [B, count, D].
  virtual void add_to_first_tokens(const Tensor& x, const Tensor& first) const = 0;

  /// x · Φ(x), the erf form.
  virtual Activated gelu(const Tensor& x, bool keep_slope) const = 0;
  /// Samples lie along the first dimension. The op is its own backward.
  virtual Tensor dropout(const Tensor& x, const DropoutMask& mask) const = 0;
  virtual Tensor add(const Tensor& a, const Tensor& b) const = 0;
  virtual Tensor multiply(const Tensor& a, const Tensor& b) const = 0;
  /// Each row of x [..., D] times `gain` [D].
  virtual Tensor scale_columns(const Tensor& x, const Tensor& gain) const = 0;
  /// Returns dx.
  virtual Tensor scale_columns_backward(const Tensor& dy, const Tensor& x, const Tensor& gain,
                                        const Tensor& gain_gradient) const = 0;
  /// total += x.
  virtual void accumulate(const Tensor& total, const Tensor& x) const = 0;
  /// total (one element) += scale · the sum of x.
  virtual void accumulate_sum(const Tensor& total, const Tensor& x, float scale) const = 0;
  /// Between fp32 and a 16-bit float type. A tensor that has the type comes back as it is.
  virtual Tensor convert(const Tensor& x, DType dtype) const = 0;

  /// Over the last dimension.
  virtual Tensor softmax(const Tensor& x) const = 0;
  virtual Tensor argmax(const Tensor& x) const = 0;
  /// `targets` are labels [B] or probabilities [B, classes]. Losses are divided by `denominator`.
  virtual CrossEntropy cross_entropy(const Tensor& logits, const Tensor& targets,
                                     const Tensor& class_weights, float smoothing,
                                     float denominator) const = 0;

  /// The Euclidean norm of all the tensors' elements together.
  virtual Tensor norm(std::span<const Tensor> tensors) const = 0;
  virtual void clip(const Tensor& gradients, const Clip& clip) const = 0;
  /// `update` holds the floats of an `AdamUpdate`.
  /// Clips as it reads if `clip.norm` is defined. Does nothing if `guard` holds a NaN or infinity.
  virtual void adam(const AdamTensors& tensors, const Tensor& update, const Clip& clip,
                    const Tensor& guard) const = 0;
};

}  // namespace vit
