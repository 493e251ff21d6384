#pragma once

#include <memory>
#include <optional>

#include "vit/models/config.hpp"
#include "vit/nn/attention_pooling.hpp"
#include "vit/nn/pooling.hpp"

namespace vit {

/// How far a pass goes.
enum class Output : std::uint8_t {
  features,   ///< all tokens [B, N, D], after the last norm
  embedding,  ///< pooled, [B, feature_dim]
  logits,     ///< [B, classes]; with no classifier, the embedding
};

/// The last norm, the pooling, any projection and the classifier.
class Head final : public PerSampleLayer {
 public:
  explicit Head(const ViTConfig& config) : norm(config.embed_dim, config.layer_norm_eps) {
    set_pooling(config);
    if (config.projection_dim > 0)
      projection.emplace(Shape{config.projection_dim, config.pooled_dim()}, false);
    if (config.num_classes == 0) return;
    classifier.emplace(config.feature_dim(), config.num_classes);
    if (config.pooling == Pooling::distilled)
      second_classifier.emplace(config.feature_dim(), config.num_classes);
  }

  /// Takes the config's pooling, and one classifier of zeros.
  void reset(const ViTConfig& config) {
    set_pooling(config);
    if (config.projection_dim == 0) projection.reset();
    second_classifier.reset();
    if (config.num_classes == 0) return classifier.reset();
    if (!classifier) {
      adopt(classifier.emplace(1, 1));
      norm.weight().expect_optimizer_for(classifier->weight());
    }
    classifier->reset(config.feature_dim(), config.num_classes);
    on_precision();
  }

  using Layer::forward;

  Tensor forward(const Tokens& tokens, Output output, Tape& tape) const {
    if (takes_as_is(tokens.x))
      return run_forward(tokens.x, tape, [&](const Tensor&) { return read(tokens, output, tape); });
    return run_forward(tokens.sum(), tape,
                       [&](const Tensor& x) { return read({x}, output, tape); });
  }

  const Layer& pooling() const { return *pooling_; }

  LayerNorm norm;
  std::optional<Linear> projection;
  std::optional<Linear> classifier;
  std::optional<Linear> second_classifier;  ///< of the distillation token

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    return read({x}, Output::logits, tape);
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const auto saved = tape.restore<Saved>();
    Tensor dx = dy;
    if (saved.output == Output::logits && second_classifier) {
      dx = classify_twice_backward(dx, saved.tokens, tape);
    } else if (saved.output != Output::features) {
      if (saved.output == Output::logits && classifier) dx = classifier->backward(dx, tape);
      if (saved.embedding.defined()) dx = dx.backend().l2_normalize_backward(dx, saved.embedding);
      if (projection) dx = projection->backward(dx, tape);
      dx = pooling_->backward(pools_first() ? norm.backward(dx, tape) : dx, tape);
    }
    return pools_first() ? dx : norm.backward(dx, tape);
  }

  void list_members(const Members& members) override {
    members.add(pools_first() ? "fc_norm" : "norm", norm);
    members.add(kind_ == Pooling::attention ? "attn_pool" : "", *pooling_);
    if (projection) members.add("projection", *projection);
    if (classifier) members.add("head", *classifier);
    if (second_classifier) members.add("head_dist", *second_classifier);
  }

  /// On the CPU these stay in fp32: that costs nothing, and they decide close calls.
  void on_precision() override {
    for (std::optional<Linear>* layer : {&projection, &classifier, &second_classifier}) {
      if (*layer && device().is_host()) (*layer)->weight().set_precision(DType::f32);
    }
  }

 private:
  struct Saved {
    Output output;
    Shape tokens;
    Tensor embedding{};  // if it was normalised
  };

  static constexpr Range kClassToken{0, 1};
  static constexpr Range kDistillationToken{1, 2};

  bool pools_first() const { return kind_ == Pooling::mean; }

  Tensor read(const Tokens& tokens, Output output, Tape& tape) const {
    Tensor x = pools_first() ? tokens.sum() : norm.forward(tokens, tape).y;
    Saved saved{output, x.shape()};
    if (output == Output::logits && second_classifier) {
      x = classify_twice(x, tape);
    } else if (output != Output::features) {
      x = pooling_->forward(x, tape);
      if (pools_first()) x = norm.forward(x, tape);
      if (projection) x = projection->forward(x, tape);
      if (output == Output::logits && classifier) {
        if (is_cosine_) saved.embedding = std::exchange(x, x.backend().l2_normalize(x));
        x = classifier->forward(x, tape);
      }
    }
    tape.save(std::move(saved));
    return x;
  }

  /// Distilled DeiT's logits: the mean of its two classifiers', each of which has its own token.
  Tensor classify_twice(const Tensor& x, Tape& tape) const {
    const Tensor first = classifier.value().forward(pool_prefix(x, kClassToken), tape);
    const Tensor second =
        second_classifier.value().forward(pool_prefix(x, kDistillationToken), tape);
    return x.backend().scale(x.backend().add(first, second), 0.5F);
  }

  Tensor classify_twice_backward(const Tensor& dy, const Shape& tokens, Tape& tape) {
    const Tensor half = dy.backend().scale(dy, 0.5F);
    Tensor dx = Tensor::zeros(tokens, dy.dtype(), dy.device());
    pool_prefix_backward(dx, second_classifier.value().backward(half, tape), kDistillationToken);
    pool_prefix_backward(dx, classifier.value().backward(half, tape), kClassToken);
    return dx;
  }

  static std::unique_ptr<Layer> make_pooling(const ViTConfig& config) {
    if (config.pooling == Pooling::class_token || config.pooling == Pooling::distilled)
      return std::make_unique<ClassTokenPooling>(config.pooled_tokens());
    if (config.pooling == Pooling::attention) {
      return std::make_unique<AttentionPooling>(
          config.embed_dim, config.num_heads, config.hidden_dim(),
          config.gated_mlp ? Activation::gelu : config.activation, config.layer_norm_eps);
    }
    return std::make_unique<MeanPooling>(
        TokenMean{config.prefix_tokens(), config.pooling == Pooling::class_and_mean});
  }

  void set_pooling(const ViTConfig& config) {
    if (pooling_ == nullptr || kind_ != config.pooling) adopt(*(pooling_ = make_pooling(config)));
    kind_ = config.pooling;
    is_cosine_ = config.cosine_head;
    note_change();
  }

  std::unique_ptr<Layer> pooling_;
  Pooling kind_ = Pooling::class_token;
  bool is_cosine_ = false;
};

}  // namespace vit
