#pragma once

#include "kernels/adam.cuh"
#include "kernels/attention.cuh"
#include "kernels/cross_entropy.cuh"
#include "kernels/layer_norm.cuh"
#include "kernels/layer_scale.cuh"
#include "kernels/linear.cuh"
#include "kernels/tokens.cuh"
#include "vit/core/backend.hpp"

namespace vit::cuda {

class CudaBackend final : public Backend {
 public:
  Tensor prepare_weight(const Tensor& weight, DType precision) const override {
    return cuda::convert(weight, precision);
  }
  Tensor linear(const Tensor& x, const Weight& weight, const Tensor& bias) const override {
    return cuda::linear(x, weight, bias);
  }
  Activated linear_gelu(const Tensor& x, const Weight& weight, const Tensor& bias,
                        const DropoutMask& mask, bool keep_slope) const override {
    return cuda::linear_gelu(x, weight, bias, mask, keep_slope);
  }
  Tensor linear_backward(const Tensor& dy, const Tensor& x, const Weight& weight,
                         const AffineGradients& gradients,
                         const InputGradient& input) const override {
    return cuda::linear_backward(dy, x, weight, gradients, input);
  }

  Normalized layer_norm(const PendingSum& input, const Tensor& weight, const Tensor& bias,
                        float eps) const override {
    return cuda::layer_norm(input, weight, bias, eps);
  }
  Tensor layer_norm_backward(const Tensor& dy, const Tensor& bypass, const Tensor& sum,
                             const Tensor& statistics, const Tensor& weight,
                             const AffineGradients& gradients) const override {
    return cuda::layer_norm_backward(dy, bypass, sum, statistics, weight, gradients);
  }

  Attended attention(const Projections& qkv, Index heads, const DropoutMask& mask) const override {
    return cuda::attention(qkv, heads, mask);
  }
  Projections attention_backward(const Tensor& dy, const Projections& qkv, const Attended& forward,
                                 const DropoutMask& mask) const override {
    return cuda::attention_backward(dy, qkv, forward, mask);
  }
  Tensor attention_weights(const Projections& qkv, Index heads) const override {
    return cuda::attention_weights(qkv, heads);
  }

  Tensor patchify(const Tensor& images, Index patch) const override {
    Tensor patches = images.empty_like(patches_shape(images.shape(), patch));
    move_patches(images, patches, patch, true);
    return patches;
  }
  Tensor unpatchify(const Tensor& patches, const Shape& images, Index patch) const override {
    Tensor pixels = patches.empty_like(images);
    move_patches(pixels, patches, patch, false);
    return pixels;
  }
  Tensor embed_tokens(const Tensor& patches, const Tensor& prefix,
                      const Tensor& positions) const override {
    return cuda::embed_tokens(patches, prefix, positions);
  }
  Tensor embed_tokens_backward(const Tensor& dy, Index prefix_tokens, const Tensor& prefix_gradient,
                               const Tensor& positions_gradient) const override {
    return cuda::embed_tokens_backward(dy, prefix_tokens, prefix_gradient, positions_gradient);
  }
  Tensor mean_tokens(const Tensor& x, const TokenMean& mean) const override {
    return cuda::mean_tokens(x, mean);
  }
  Tensor mean_tokens_backward(const Tensor& dy, const Shape& x,
                              const TokenMean& mean) const override {
    return cuda::mean_tokens_backward(dy, x, mean);
  }
  Tensor first_tokens(const Tensor& x, Index count) const override {
    return take_tokens(x, 0, count);
  }
  void add_to_first_tokens(const Tensor& x, const Tensor& first) const override {
    Asides::join_all();
    move_tokens(x, first, 0, true);
  }

  Activated gelu(const Tensor& x, bool keep_slope) const override {
    return bias_gelu(x.empty_like(), x, {}, {}, keep_slope);
  }
  Tensor dropout(const Tensor& x, const DropoutMask& mask) const override {
    return cuda::dropout(x, mask);
  }
  Tensor add(const Tensor& a, const Tensor& b) const override {
    return combine_into<false>(a.empty_like(), a, b);
  }
  Tensor multiply(const Tensor& a, const Tensor& b) const override {
    return combine_into<true>(a.empty_like(), a, b);
  }
  Tensor scale_columns(const Tensor& x, const Tensor& gain) const override {
    return cuda::scale_columns(x, gain);
  }
  Tensor scale_columns_backward(const Tensor& dy, const Tensor& x, const Tensor& gain,
                                const Tensor& gain_gradient) const override {
    return cuda::scale_columns_backward(dy, x, gain, gain_gradient);
  }
  void accumulate(const Tensor& total, const Tensor& x) const override {
    Asides::join_all();
    combine_into<false>(total, total, x);
  }
  void accumulate_sum(const Tensor& total, const Tensor& x, float scale) const override {
    reduce(Reduction::add, elements(total), x, x.size(), scale);
  }
  Tensor convert(const Tensor& x, DType dtype) const override { return cuda::convert(x, dtype); }

  Tensor softmax(const Tensor& x) const override { return cuda::softmax(x); }
  Tensor argmax(const Tensor& x) const override { return cuda::argmax(x); }
  CrossEntropy cross_entropy(const Tensor& logits, const Tensor& targets,
                             const Tensor& class_weights, float smoothing,
                             float denominator) const override {
    return cuda::cross_entropy(logits, targets, class_weights, smoothing, denominator);
  }

  Tensor norm(std::span<const Tensor> tensors) const override { return cuda::norm(tensors); }
  void clip(const Tensor& gradients, const Clip& clip) const override {
    cuda::clip(gradients, clip);
  }
  void adam(const AdamTensors& tensors, const Tensor& update, const Clip& clip,
            const Tensor& guard) const override {
    cuda::adam(tensors, update, clip, guard);
  }
};

}  // namespace vit::cuda
