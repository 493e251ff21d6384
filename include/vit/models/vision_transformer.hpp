#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "vit/core/api.hpp"
#include "vit/core/file.hpp"
#include "vit/models/config.hpp"
#include "vit/nn/class_token.hpp"
#include "vit/nn/patch_embedding.hpp"
#include "vit/nn/transformer_block.hpp"

namespace vit {

/// The Vision Transformer of Dosovitskiy et al.: images [B, C, H, W] to logits [B, classes].
/// It is final because `save` tells timm that the weights are those of exactly this architecture.
class VisionTransformer final : public PerSampleLayer {
 public:
  explicit VisionTransformer(const ViTConfig& config = {})
      : config_(config.checked("VisionTransformer")),
        patches_(config.image_size, config.patch_size, config.in_channels, config.embed_dim),
        tokens_(config.num_patches(), config.embed_dim),
        dropout_(config.dropout),
        blocks_(make_blocks(config)),
        norm_(config.embed_dim, config.layer_norm_eps),
        head_(config.embed_dim, config.num_classes),
        info_{.mean = std::vector<double>(config.in_channels, 0),
              .deviation = std::vector<double>(config.in_channels, 1)} {
    for (int label = 0; label < config.num_classes; ++label)
      info_.labels.push_back(std::to_string(label));
  }

  /// Opens a folder that `save` wrote.
  VIT_API static VisionTransformer load(const Path& folder);

  /// Writes `config.json` and `model.safetensors`, in timm's layout.
  VIT_API void save(const Path& folder, DType dtype = DType::f32) const;

  /// Each block's attention weights, [B, heads, N, N]: row i says where token i looks.
  std::vector<Tensor> get_attention_maps(const Tensor& images) const {
    std::vector<Tensor> maps;
    Tape tape = Tape::inference(&maps);
    forward(images, tape);
    return maps;
  }

  const ViTConfig& config() const { return config_; }
  const ModelInfo& info() const { return info_; }
  const std::vector<std::string>& labels() const { return info_.labels; }
  ParameterCount get_parameters_count() const { return count_parameters(parameters()); }

  void set_labels(std::vector<std::string> labels) {
    require(std::ssize(labels) == config_.num_classes, "VisionTransformer: ", labels.size(),
            " labels for ", config_.num_classes, " classes");
    info_.labels = std::move(labels);
  }

  /// Records, for those who load the model, that its inputs are (pixel / 255 - mean) / deviation.
  void set_normalization(std::vector<double> mean, std::vector<double> deviation) {
    require(std::ssize(mean) == config_.in_channels && mean.size() == deviation.size(),
            "VisionTransformer: ", mean.size(), " means and ", deviation.size(), " deviations for ",
            config_.in_channels, " channels");
    info_.mean = std::move(mean);
    info_.deviation = std::move(deviation);
  }

  // The parts, to freeze them one by one.
  PatchEmbedding& patch_embedding() { return patches_; }
  TransformerBlock& block(Index index) {
    return blocks_[checked_index("VisionTransformer: block", index, config_.depth)];
  }
  Linear& head() { return head_; }

 protected:
  Tensor on_forward(const Tensor& images, Tape& tape) const override {
    const Index frozen = tape.is_raw_input(images) ? frozen_stages() : 0;
    PendingSum x;  // [B, N, D]
    {
      const auto unsaved = tape.paused(frozen > 0);
      x = {dropout_.forward(tokens_.forward(patches_.forward(images, tape), tape), tape)};
    }
    for (Index i = 0; i < config_.depth; ++i) {
      const auto unsaved = tape.paused(frozen > 1 + i);
      // The head sees the class token alone, so the last block computes no other.
      const bool class_token_only = i + 1 == config_.depth && tape.attention_maps() == nullptr;
      x = blocks_[i].advance(x, class_token_only ? 1 : config_.num_tokens(), tape);
    }
    tape.save(frozen);
    return head_.forward(pooling_.forward(norm_.add_and_normalize(x, tape).y, tape), tape);
  }

  Tensor on_backward(const Tensor& d_logits, Tape& tape) override {
    Tensor dx = pooling_.backward(head_.backward(d_logits, tape), tape);
    dx = norm_.add_and_normalize_backward(dx, {}, tape);
    const auto frozen = tape.restore<Index>();
    for (Index i = config_.depth - 1; i >= 0 && frozen <= 1 + i; --i)
      dx = blocks_[i].advance_backward(dx, tape);
    if (frozen > 0) return {};
    return patches_.backward(tokens_.backward(dropout_.backward(dx, tape), tape), tape);
  }

  void list_members(const Members& members) override {
    members.add("", tokens_);
    members.add("patch_embed", patches_);
    members.add("", dropout_);
    for (std::size_t i = 0; i < blocks_.size(); ++i)
      members.add("blocks." + std::to_string(i), blocks_[i]);
    members.add("norm", norm_);
    members.add("", pooling_);
    members.add("head", head_);
  }

 private:
  /// How many of the first stages (the embedding, then each block) are frozen. Backward ends there.
  Index frozen_stages() const {
    if (!tokens_.is_frozen() || !patches_.is_frozen()) return 0;
    const auto is_frozen = [](const Layer& block) { return block.is_frozen(); };
    return 1 + (std::find_if_not(blocks_.begin(), blocks_.end(), is_frozen) - blocks_.begin());
  }

  static std::vector<TransformerBlock> make_blocks(const ViTConfig& config) {
    std::vector<TransformerBlock> blocks;
    blocks.reserve(config.depth);
    for (int i = 0; i < config.depth; ++i) {
      blocks.emplace_back(
          config.embed_dim, config.num_heads, config.mlp_ratio, config.dropout,
          BlockOptions{.mlp_dim = config.mlp_dim,
                       .drop_path = config.drop_path * i / std::max(config.depth - 1, 1),
                       .layer_norm_eps = config.layer_norm_eps});
    }
    return blocks;
  }

  ViTConfig config_;
  PatchEmbedding patches_;
  TokenEmbedding tokens_;
  Dropout dropout_;
  std::vector<TransformerBlock> blocks_;
  LayerNorm norm_;
  ClassTokenPooling pooling_;
  Linear head_;
  ModelInfo info_;
};

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/models/vision_transformer.impl.hpp"
#endif
