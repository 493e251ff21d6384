/// transformers' DINOv3: RoPE in place of a position table, and in some sizes a gated MLP.
#pragma once

#include "vit/models/families/transformers.hpp"

namespace vit::detail {

struct Dinov3Family : TransformersFamily {
  ModelDescription read_layers(const JsonValue& document) const override {
    ModelDescription model = read_transformers_config(
        document, {.embed_dim = 384,
                   .num_heads = 6,
                   .dropout = 0,
                   .mlp_dim = 1536,
                   .drop_path = document.value_or("drop_path_rate", 0.0),
                   .layer_norm_eps = 1e-5,
                   .layer_scale = 1,
                   .registers = document.value_or("num_register_tokens", 0),
                   .gated_mlp = document.value_or("use_gated_mlp", false),
                   .position_table = false,
                   .rope = RopeKind::dinov3,
                   .rope_theta = document.value_or("rope_theta", 100.0)});
    const auto read_bias = [&](const char* key, bool usual,
                               std::initializer_list<const char*> layers) {
      if (!document.value_or(key, usual))
        model.absent_biases.insert(model.absent_biases.end(), layers.begin(), layers.end());
    };
    read_bias("query_bias", true, {"attn.q"});
    read_bias("key_bias", false, {"attn.k"});
    read_bias("value_bias", true, {"attn.v"});
    read_bias("proj_bias", true, {"attn.proj"});
    read_bias("mlp_bias", true, {"mlp.fc1", "mlp.fc1_g", "mlp.fc1_x", "mlp.fc2"});
    return model;
  }
  std::string tensor_name(std::string name, const ViTConfig& config) const override {
    if (!config.gated_mlp) name = renamed(std::move(name), {{"mlp.up_proj.", "mlp.fc1."}});
    name = renamed(std::move(name),
                   {{"embeddings.patch_embeddings.", "patch_embed.proj."}, {"layer.", "blocks."}});
    return name_from_transformers(std::move(name), "model.");
  }
  std::string usual_processor() const override { return "DINOv3ViTImageProcessor"; }
};

}  // namespace vit::detail
