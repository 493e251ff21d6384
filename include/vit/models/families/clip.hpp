/// transformers' CLIP, whole or its image tower alone.
#pragma once

#include "vit/models/families/towers.hpp"

namespace vit::detail {

struct ClipFamily : TransformersFamily {
  ModelDescription read_layers(const JsonValue& document) const override {
    return read_transformers_config(tower_settings(document, "vision_config"),
                                    {.patch_size = 32,
                                     .dropout = 0,
                                     .mlp_dim = 3072,
                                     .layer_norm_eps = 1e-5,
                                     .pre_norm = true,
                                     .activation = Activation::quick_gelu});
  }
  std::string tensor_name(std::string name, const ViTConfig& /*config*/) const override {
    if (is_of_text_tower(name)) return "";
    name = renamed(std::move(name), {{"embeddings.class_embedding", "cls_token"},
                                     {"pre_layrnorm.", "norm_pre."},
                                     {"visual_projection.", "projection."}});
    return name_in_tower(std::move(name), "vision_model.");
  }
  void read_head(ViTConfig& config, StoredWeights& weights) const override {
    require(config.num_classes == 0,
            "vit does not support CLIPForImageClassification, whose head skips the last norm");
    if (weights.has("projection.weight")) config.projection_dim = weights.rows("projection.weight");
  }
  std::string usual_processor() const override { return "CLIPImageProcessor"; }

  static TextDescription read_text(const JsonValue& document) {
    const JsonValue settings = tower_settings(document, "text_config");
    TextDescription tower = read_text_tower(settings,
                                            {.embed_dim = 512,
                                             .num_heads = 8,
                                             .dropout = 0,
                                             .mlp_dim = 2048,
                                             .layer_norm_eps = 1e-5,
                                             .activation = Activation::quick_gelu},
                                            49408, 77);
    const int end = settings.value_or("eos_token_id", 49407);
    tower.end_token = end == 2 ? TextDescription::kLargestId : end;  // the first configs all say 2
    return tower;
  }
};

}  // namespace vit::detail
