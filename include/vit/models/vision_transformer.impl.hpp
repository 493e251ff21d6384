/// Building a model, and changing its ends.
#pragma once

#include <cstring>

#include "vit/data/colour.hpp"
#include "vit/io/image_file.hpp"
#include "vit/models/vision_transformer.hpp"

namespace vit {
namespace detail {

inline std::unique_ptr<Layer> make_pooling(const ViTConfig& config) {
  if (config.pooling == Pooling::class_token) return std::make_unique<ClassTokenPooling>();
  return std::make_unique<MeanPooling>(
      TokenMean{config.prefix_tokens(), config.pooling == Pooling::class_and_mean});
}

}  // namespace detail

VIT_API VisionTransformer::VisionTransformer(const ViTConfig& config)
    : config_(config.checked("VisionTransformer")),
      patches_(config.image_size, config.patch_size, config.in_channels, config.embed_dim,
               !config.pre_norm),
      tokens_(config.num_patches(), config.embed_dim, config.registers),
      dropout_(config.dropout),
      norm_(config.embed_dim, config.layer_norm_eps),
      pooling_(detail::make_pooling(config)),
      info_{numbered_labels(config.num_classes), Preprocessing::plain(config.in_channels)} {
  patches_.set_image_size(config.input_size().height, config.input_size().width);
  if (config.pre_norm) first_norm_.emplace(config.embed_dim, config.layer_norm_eps);
  blocks_.reserve(config.depth);
  for (int i = 0; i < config.depth; ++i) {
    blocks_.emplace_back(config.embed_dim, config.num_heads, config.mlp_ratio, config.dropout,
                         BlockOptions{.mlp_dim = config.mlp_dim,
                                      .layer_norm_eps = config.layer_norm_eps,
                                      .layer_scale = config.layer_scale});
  }
  if (config.num_classes > 0) head_.emplace(config.feature_dim(), config.num_classes);
  set_dropout(config.dropout, config.drop_path);
}

VIT_API void VisionTransformer::list_members(const Members& members) {
  members.add("", tokens_);
  members.add("patch_embed", patches_);
  members.add("", dropout_);
  if (first_norm_) members.add("norm_pre", *first_norm_);
  for (std::size_t i = 0; i < blocks_.size(); ++i)
    members.add("blocks." + std::to_string(i), blocks_[i]);
  members.add(config_.pooling == Pooling::mean ? "fc_norm" : "norm", norm_);
  members.add("", *pooling_);
  if (head_) members.add("head", *head_);
}

VIT_API void VisionTransformer::prepare_weights(DType precision) {
  Layer::prepare_weights(precision);
  // The head stays in fp32: that costs nothing, and it decides close calls.
  if (head_ && device().is_host()) head_->weight().prepare(DType::f32);
}

VIT_API void VisionTransformer::set_dropout(double dropout, double drop_path) {
  ViTConfig changed = config_;
  changed.dropout = dropout;
  changed.drop_path = drop_path;
  config_ = changed.checked("set_dropout");
  dropout_.set_rate(dropout);
  for (int i = 0; i < config_.depth; ++i)
    blocks_[i].set_dropout(dropout, drop_path * i / std::max(config_.depth - 1, 1));
}

VIT_API Tensor VisionTransformer::preprocess(const ImageView& picture) const {
  const Preprocessing& settings = info_.preprocessing;
  const Image fitted = settings.fit(picture, config_.input_size());
  Tensor batch = Tensor::empty({1, fitted.channels(), fitted.height(), fitted.width()});
  normalize(to_planes(fitted, batch.values()), settings.mean, settings.deviation);
  return batch;
}

VIT_API Tensor VisionTransformer::preprocess(const Path& file) const {
  const Image picture = load_image(file, info_.preprocessing.format_to_load());
  try {
    return preprocess(picture.view());
  } catch (const Error& error) {
    fail(file, ": ", error.what());
  }
}

VIT_API void VisionTransformer::set_image_size(ImageSize size) {
  if (size.checked("set_image_size") == config_.input_size()) return;
  ViTConfig resized = config_;
  resized.set_input_size(size);
  resized.checked("set_image_size");

  const Tensor present = tokens_.positions().value().to(Device::cpu());
  const bool untrained_since =
      first_positions_.values.defined() &&
      std::memcmp(first_positions_.resampled(config_.grid(), info_.position_filter).raw(),
                  present.raw(), present.bytes()) == 0;
  if (!untrained_since) first_positions_ = {present.clone(), config_.grid()};
  tokens_.positions().replace(first_positions_.resampled(resized.grid(), info_.position_filter));
  patches_.set_image_size(size.height, size.width);
  config_ = resized;
}

VIT_API void VisionTransformer::reset_head(std::vector<std::string> labels) {
  ViTConfig changed = config_;
  changed.num_classes =
      static_cast<int>(std::min<std::size_t>(labels.size(), std::numeric_limits<int>::max()));
  if (changed.pooling == Pooling::class_and_mean) changed.pooling = Pooling::class_token;
  config_ = changed.checked("reset_head");
  info_.labels = std::move(labels);
  pooling_ = detail::make_pooling(config_);
  recorded_embedding_->forget();
  if (config_.num_classes == 0) {
    head_.reset();
  } else {
    // An old head's parameters stay the same handles, which an optimizer may hold.
    if (!head_) head_.emplace(1, 1);
    head_->weight().replace(Tensor::zeros({config_.num_classes, config_.feature_dim()}));
    head_->bias().replace(Tensor::zeros({config_.num_classes}));
    head_->unfreeze();
  }
  to(device());
}

}  // namespace vit
