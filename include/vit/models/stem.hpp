#pragma once

#include <cmath>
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
  double patch_dropout = 0;       ///< the share of each sample's patches that training leaves out

 protected:
  Tensor on_forward(const Tensor& images, Tape& tape) const override {
    TokenSubset kept = patches_to_keep(images, tape);
    Tensor x = tokens.forward(patches.forward(images, kept, tape), tape);
    kept.prefix = tokens.prefix_tokens();
    x = dropout.forward(gathered(x, kept), tape);  // each token has its position by now
    if (norm) x = norm->forward(x, tape);
    tape.save(std::move(kept));
    return x;
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const auto kept = tape.restore<TokenSubset>();
    const Tensor dx = dropout.backward(norm ? norm->backward(dy, tape) : dy, tape);
    return patches.backward(tokens.backward(scattered(dx, kept), tape), tape);
  }

  void list_members(const Members& members) override {
    members.add("", tokens);
    members.add("patch_embed", patches);
    members.add("", dropout);
    if (norm) members.add("norm_pre", *norm);
  }

 private:
  /// As many for each sample, and at least one. Undefined if all are kept.
  TokenSubset patches_to_keep(const Tensor& images, Tape& tape) const {
    if (patch_dropout == 0) return {};  // with no site, which would change the other masks
    const DropoutMask mask = dropout_mask(tape, static_cast<float>(patch_dropout));
    if (!mask.active()) return {};
    expect_floats("PatchEmbedding", images);
    const Index all = patches.num_patches();
    return {images.backend().shuffled_places(images, all, mask),
            std::max<Index>(std::llround(static_cast<double>(all) * (1 - patch_dropout)), 1)};
  }
};

}  // namespace vit
