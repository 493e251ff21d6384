#pragma once

#include <cstring>
#include <optional>

#include "vit/models/config.hpp"
#include "vit/models/positions.hpp"
#include "vit/nn/patch_embedding.hpp"
#include "vit/nn/token_embedding.hpp"

namespace vit {

/// Images [B, C, H, W] to tokens [B, N, D]: patches, learned tokens and positions.
class Stem final : public PerSampleLayer {
 public:
  explicit Stem(const ViTConfig& config)
      : patches(config.patch_size, config.patch_size, config.in_channels, config.embed_dim,
                !config.pre_norm),
        tokens(config.num_patches(), config.embed_dim, config.registers,
               {config.class_token, config.position_table}),
        dropout(config.dropout) {
    patches.set_image_size(config.input_size().height, config.input_size().width,
                           config.drops_edges);
    if (config.pre_norm) norm.emplace(config.embed_dim, config.layer_norm_eps);
  }

  /// Goes from the input size of one config to that of another, by resampling the positions.
  void resize(const ViTConfig& from, const ViTConfig& to, PositionFilter filter) {
    patches.set_image_size(to.input_size().height, to.input_size().width, to.drops_edges);
    const std::optional<Parameter>& positions = tokens.positions();
    if (!positions) return;
    const Tensor present = positions->value().to(Device::cpu());
    const bool untrained_since = first_positions.values.defined() &&
                                 std::memcmp(first_positions.resampled(from.grid(), filter).raw(),
                                             present.raw(), present.bytes()) == 0;
    if (!untrained_since) first_positions = {present.clone(), from.grid()};
    positions->replace(first_positions.resampled(to.grid(), filter));
  }

  PatchEmbedding patches;
  TokenEmbedding tokens;
  Dropout dropout;
  std::optional<LayerNorm> norm;
  PositionTable first_positions;  ///< before any resampling, so that sizes do not blur in turn

 protected:
  Tensor on_forward(const Tensor& images, Tape& tape) const override {
    const Tensor x = dropout.forward(tokens.forward(patches.forward(images, tape), tape), tape);
    return norm ? norm->forward(x, tape) : x;
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const Tensor dx = norm ? norm->backward(dy, tape) : dy;
    return patches.backward(tokens.backward(dropout.backward(dx, tape), tape), tape);
  }

  void list_members(const Members& members) override {
    members.add("", tokens);
    members.add("patch_embed", patches);
    members.add("", dropout);
    if (norm) members.add("norm_pre", *norm);
  }
};

}  // namespace vit
