#pragma once

#include <chrono>
#include <map>
#include <mutex>

#include "table.hpp"

namespace bench {

/// While it lives, it stands in for a device's back end and times each op.
class Profiler final : public vit::Backend {
 public:
  struct Total {
    double seconds = 0;
    double flops = 0;  ///< of matrix products
  };

  explicit Profiler(vit::Device device) : device_(device), ops_(device.backend()) {
    device.driver().stand_in = this;
  }
  ~Profiler() override { device_.driver().stand_in = nullptr; }
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;

  const std::map<std::string, Total>& totals() const { return totals_; }

  // Short names for the signatures below.
  using In = const Tensor&;
  using Mask = const vit::DropoutMask&;
  using Gradients = const vit::AffineGradients&;
  using Qkv = const vit::Projections&;
  using Weight = const vit::Weight&;

  Tensor prepare_weight(In weight, vit::DType precision) const override {
    return ops_.prepare_weight(weight, precision);
  }
  Tensor linear(In x, Weight weight, In bias) const override {
    return timed("linear", flops(x, weight)), ops_.linear(x, weight, bias);
  }
  vit::Activated linear_gelu(In x, Weight weight, In bias, Mask mask, bool slope) const override {
    return timed("linear_gelu", flops(x, weight)), ops_.linear_gelu(x, weight, bias, mask, slope);
  }
  Tensor linear_backward(In dy, In x, Weight weight, Gradients gradients,
                         const vit::InputGradient& input) const override {
    const int products = (gradients.weight.defined() ? 1 : 0) + (input.wanted ? 1 : 0);
    return timed("linear_backward", products * flops(x, weight)),
           ops_.linear_backward(dy, x, weight, gradients, input);
  }
  vit::Normalized layer_norm(const vit::PendingSum& input, In weight, In bias,
                             float eps) const override {
    return timed("layer_norm"), ops_.layer_norm(input, weight, bias, eps);
  }
  Tensor layer_norm_backward(In dy, In bypass, In sum, In statistics, In weight,
                             Gradients gradients) const override {
    return timed("layer_norm_backward"),
           ops_.layer_norm_backward(dy, bypass, sum, statistics, weight, gradients);
  }
  vit::Attended attention(Qkv qkv, Index heads, Mask mask) const override {
    return timed("attention", 2 * flops(qkv)), ops_.attention(qkv, heads, mask);
  }
  vit::Projections attention_backward(In dy, Qkv qkv, const vit::Attended& forward,
                                      Mask mask) const override {
    return timed("attention_backward", 5 * flops(qkv)),
           ops_.attention_backward(dy, qkv, forward, mask);
  }
  Tensor attention_weights(Qkv qkv, Index heads) const override {
    return timed("attention", flops(qkv)), ops_.attention_weights(qkv, heads);
  }
  Tensor patchify(In images, Index patch) const override {
    return timed("tokens"), ops_.patchify(images, patch);
  }
  Tensor unpatchify(In patches, const vit::Shape& images, Index patch) const override {
    return timed("tokens"), ops_.unpatchify(patches, images, patch);
  }
  Tensor embed_tokens(In patches, In prefix, In positions) const override {
    return timed("tokens"), ops_.embed_tokens(patches, prefix, positions);
  }
  Tensor embed_tokens_backward(In dy, Index tokens, In prefix, In positions) const override {
    return timed("tokens"), ops_.embed_tokens_backward(dy, tokens, prefix, positions);
  }
  Tensor mean_tokens(In x, const vit::TokenMean& mean) const override {
    return timed("tokens"), ops_.mean_tokens(x, mean);
  }
  Tensor mean_tokens_backward(In dy, const vit::Shape& x,
                              const vit::TokenMean& mean) const override {
    return timed("tokens"), ops_.mean_tokens_backward(dy, x, mean);
  }
  Tensor first_tokens(In x, Index count) const override {
    return timed("tokens"), ops_.first_tokens(x, count);
  }
  void add_to_first_tokens(In x, In first) const override {
    timed("tokens"), ops_.add_to_first_tokens(x, first);
  }
  vit::Activated gelu(In x, bool slope) const override {
    return timed("elementwise"), ops_.gelu(x, slope);
  }
  Tensor dropout(In x, Mask mask) const override {
    return timed("elementwise"), ops_.dropout(x, mask);
  }
  Tensor add(In a, In b) const override { return timed("elementwise"), ops_.add(a, b); }
  Tensor multiply(In a, In b) const override { return timed("elementwise"), ops_.multiply(a, b); }
  Tensor scale_columns(In x, In gain) const override {
    return timed("elementwise"), ops_.scale_columns(x, gain);
  }
  Tensor scale_columns_backward(In dy, In x, In gain, In gradient) const override {
    return timed("elementwise"), ops_.scale_columns_backward(dy, x, gain, gradient);
  }
  void accumulate(In total, In x) const override {
    timed("elementwise"), ops_.accumulate(total, x);
  }
  void accumulate_sum(In total, In x, float scale) const override {
    timed("loss"), ops_.accumulate_sum(total, x, scale);
  }
  Tensor convert(In x, vit::DType dtype) const override {
    return timed("elementwise"), ops_.convert(x, dtype);
  }
  Tensor softmax(In x) const override { return timed("loss"), ops_.softmax(x); }
  Tensor argmax(In x) const override { return timed("loss"), ops_.argmax(x); }
  vit::CrossEntropy cross_entropy(In logits, In targets, In weights, float smoothing,
                                  float denominator) const override {
    return timed("loss"), ops_.cross_entropy(logits, targets, weights, smoothing, denominator);
  }
  Tensor norm(std::span<const Tensor> tensors) const override {
    return timed("adamw"), ops_.norm(tensors);
  }
  void clip(In gradients, const vit::Clip& clip) const override {
    timed("adamw"), ops_.clip(gradients, clip);
  }
  void adam(const vit::AdamTensors& tensors, In update, const vit::Clip& clip,
            In guard) const override {
    timed("adamw"), ops_.adam(tensors, update, clip, guard);
  }

 private:
  /// Times the rest of the statement that makes it.
  struct Timer {
    const Profiler& profiler;
    const char* op;
    double flops;
    std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

    ~Timer() {
      profiler.device_.synchronize();
      const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
      // Inside a slice of the batch, an op has one of the threads.
      const double share = vit::parallel_parts(vit::kMaxThreads, Index{1} << 32) /
                           static_cast<double>(vit::num_threads());
      const std::lock_guard lock(profiler.mutex_);
      profiler.totals_[op].seconds += share * spent.count();
      profiler.totals_[op].flops += flops;
    }
  };

  Timer timed(const char* op, double flops = 0) const { return {*this, op, flops}; }

  static double flops(In x, Weight weight) {
    return 2 * static_cast<double>(x.size() * weight.rows.size());
  }
  static double flops(Qkv qkv) {
    return 2 * static_cast<double>(qkv.queries.dim(0) * qkv.queries.dim(1) *
                                   qkv.keys_values.dim(1) * qkv.width());
  }

  vit::Device device_;
  const vit::Backend& ops_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, Total> totals_;
};

}  // namespace bench
