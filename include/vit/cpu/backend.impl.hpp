#pragma once

#include "vit/cpu/adam.hpp"
#include "vit/cpu/attention.hpp"
#include "vit/cpu/backend.hpp"
#include "vit/cpu/cross_entropy.hpp"
#include "vit/cpu/elementwise.hpp"
#include "vit/cpu/layer_norm.hpp"
#include "vit/cpu/layer_scale.hpp"
#include "vit/cpu/linear.hpp"
#include "vit/cpu/tokens.hpp"

namespace vit::cpu {

class CpuBackend final : public Backend {
 public:
  Tensor prepare_weight(const Tensor& weight, DType precision) const override {
    return narrow::prepare(weight, precision);
  }
  Tensor linear(const Tensor& x, const Weight& weight, const Tensor& bias) const override {
    return cpu::linear(x, weight, bias);
  }
  Activated linear_gelu(const Tensor& x, const Weight& weight, const Tensor& bias,
                        const DropoutMask& mask, bool keep_slope) const override {
    return cpu::linear_gelu(x, weight, bias, mask, keep_slope);
  }
  Tensor linear_backward(const Tensor& dy, const Tensor& x, const Weight& weight,
                         const AffineGradients& gradients,
                         const InputGradient& input) const override {
    return cpu::linear_backward(dy, x, weight, gradients, input);
  }

  Normalized layer_norm(const PendingSum& input, const Tensor& weight, const Tensor& bias,
                        float eps) const override {
    return cpu::layer_norm(input, weight, bias, eps);
  }
  Tensor layer_norm_backward(const Tensor& dy, const Tensor& bypass, const Tensor& sum,
                             const Tensor& statistics, const Tensor& weight,
                             const AffineGradients& gradients) const override {
    return cpu::layer_norm_backward(dy, bypass, sum, statistics, weight, gradients);
  }

  Attended attention(const Projections& qkv, Index heads, const DropoutMask& mask) const override {
    return cpu::attention(qkv, heads, mask);
  }
  Projections attention_backward(const Tensor& dy, const Projections& qkv, const Attended& forward,
                                 const DropoutMask& mask) const override {
    return cpu::attention_backward(dy, qkv, forward, mask);
  }
  Tensor attention_weights(const Projections& qkv, Index heads) const override {
    return cpu::attention_weights(qkv, heads);
  }

  Tensor patchify(const Tensor& images, Index patch) const override {
    return cpu::patchify(images, patch);
  }
  Tensor unpatchify(const Tensor& patches, const Shape& images, Index patch) const override {
    return cpu::unpatchify(patches, images, patch);
  }
  Tensor embed_tokens(const Tensor& patches, const Tensor& prefix,
                      const Tensor& positions) const override {
    return cpu::embed_tokens(patches, prefix, positions);
  }
  Tensor embed_tokens_backward(const Tensor& dy, Index prefix_tokens, const Tensor& prefix_gradient,
                               const Tensor& positions_gradient) const override {
    return cpu::embed_tokens_backward(dy, prefix_tokens, prefix_gradient, positions_gradient);
  }
  Tensor mean_tokens(const Tensor& x, const TokenMean& mean) const override {
    return cpu::mean_tokens(x, mean);
  }
  Tensor mean_tokens_backward(const Tensor& dy, const Shape& x,
                              const TokenMean& mean) const override {
    return cpu::mean_tokens_backward(dy, x, mean);
  }
  Tensor first_tokens(const Tensor& x, Index count) const override {
    return cpu::first_tokens(x, count);
  }
  void add_to_first_tokens(const Tensor& x, const Tensor& first) const override {
    cpu::add_to_first_tokens(x, first);
  }

  Activated gelu(const Tensor& x, bool keep_slope) const override {
    return cpu::gelu(x, keep_slope);
  }
  Tensor dropout(const Tensor& x, const DropoutMask& mask) const override {
    return cpu::dropout(x, mask);
  }
  Tensor add(const Tensor& a, const Tensor& b) const override {
    return map_into(a.empty_like(), std::plus{}, a, b);
  }
  Tensor multiply(const Tensor& a, const Tensor& b) const override {
    return map_into(a.empty_like(), std::multiplies{}, a, b);
  }
  Tensor scale_columns(const Tensor& x, const Tensor& gain) const override {
    return cpu::scale_columns(x, gain);
  }
  Tensor scale_columns_backward(const Tensor& dy, const Tensor& x, const Tensor& gain,
                                const Tensor& gain_gradient) const override {
    return cpu::scale_columns_backward(dy, x, gain, gain_gradient);
  }
  void accumulate(const Tensor& total, const Tensor& x) const override {
    map_into(total, std::plus{}, total, x);
  }
  void accumulate_sum(const Tensor& total, const Tensor& x, float scale) const override {
    *total.data() += scale * sum(x.data(), x.size());
  }
  Tensor convert(const Tensor& x, DType dtype) const override { return cpu::convert(x, dtype); }

  Tensor softmax(const Tensor& x) const override { return cpu::softmax(x); }
  Tensor argmax(const Tensor& x) const override { return cpu::argmax(x); }
  CrossEntropy cross_entropy(const Tensor& logits, const Tensor& targets,
                             const Tensor& class_weights, float smoothing,
                             float denominator) const override {
    return cpu::cross_entropy(logits, targets, class_weights, smoothing, denominator);
  }

  Tensor norm(std::span<const Tensor> tensors) const override { return cpu::norm(tensors); }
  void clip(const Tensor& gradients, const Clip& clip) const override {
    cpu::clip(gradients, clip);
  }
  void adam(const AdamTensors& tensors, const Tensor& update, const Clip& clip,
            const Tensor& guard) const override {
    cpu::adam(tensors, update, clip, guard);
  }
};

VIT_API const Backend& backend() {
  static const Backend& ops = *new CpuBackend;  // never destroyed, like the driver
  return ops;
}

#if defined(__AVX512F__)
VIT_API constinit const X86Extension kRequiredExtension = X86Extension::avx512;
#elif defined(__AVX2__)
VIT_API constinit const X86Extension kRequiredExtension = X86Extension::avx2;
#else
VIT_API constinit const X86Extension kRequiredExtension = X86Extension::none;
#endif

VIT_API std::string obstacle_to(DType precision) {
  if (precision == DType::f32) return "";
  return precision == DType::bf16 || precision == DType::i8
             ? narrow::obstacle_to(precision)
             : "the precisions are fp32, bf16 and int8";
}

VIT_API const char* instruction_set() { return packet_instruction_set(); }

}  // namespace vit::cpu
