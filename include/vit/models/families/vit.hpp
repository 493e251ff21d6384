/// transformers' ViT, and the encoder of ViT-MAE with no masking.
#pragma once

#include "vit/models/families/transformers.hpp"

namespace vit::detail {

struct VitFamily : TransformersFamily {
  ModelDescription read_layers(const JsonValue& document) const override {
    return read_transformers_config(document,
                                    {.dropout = 0, .mlp_dim = 3072, .layer_norm_eps = 1e-12});
  }
  std::string tensor_name(std::string name, const ViTConfig& /*config*/) const override {
    return name_from_transformers(std::move(name), "vit.");
  }
  std::string usual_processor() const override { return "ViTImageProcessor"; }
};

struct MaeFamily : VitFamily {
  std::string tensor_name(std::string name, const ViTConfig& config) const override {
    return name.starts_with("decoder.") ? "" : VitFamily::tensor_name(std::move(name), config);
  }
};

}  // namespace vit::detail
