/// transformers' SigLIP and fixed-size SigLIP 2: whole, the image tower alone, or as a classifier.
#pragma once

#include "vit/models/families/towers.hpp"

namespace vit::detail {

struct SiglipFamily : TransformersFamily {
  static constexpr ViTConfig kTower{.dropout = 0,
                                    .mlp_dim = 3072,
                                    .pooling = Pooling::attention,
                                    .activation = Activation::gelu_tanh,
                                    .class_token = false};

  ModelDescription read_layers(const JsonValue& document) const override {
    const JsonValue settings = tower_settings(document, "vision_config");
    ModelDescription model = read_transformers_config(settings, kTower);
    if (!settings.value_or("vision_use_head", true)) model.config.pooling = Pooling::mean_of_norms;
    return model;
  }
  std::string tensor_name(std::string name, const ViTConfig& /*config*/) const override {
    if (is_of_text_tower(name)) return "";
    name = renamed(std::move(name), {{"head.probe", "head.latent"},
                                     {"head.attention.in_proj_", "head.qkv."},
                                     {"head.attention.out_proj.", "head.proj."},
                                     {"head.", "attn_pool."}});
    return name_in_tower(std::move(name), "vision_model.");
  }
  /// The classifier sees the mean of the tokens, though the file still has the pooling's weights.
  void read_head(ViTConfig& config, StoredWeights& weights) const override {
    if (config.num_classes == 0) return;
    config.pooling = Pooling::mean_of_norms;
    weights.drop("attn_pool.");
  }
  std::string usual_processor() const override { return "SiglipImageProcessor"; }

  static TextDescription read_text(const JsonValue& document) {
    TextDescription tower =
        read_text_tower(tower_settings(document, "text_config"), kTower, 32000, 64);
    tower.scores_by_sigmoid = true;
    return tower;
  }
};

}  // namespace vit::detail
