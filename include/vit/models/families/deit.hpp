/// transformers' DeiT: a ViT with a distillation token, which is a register here.
#pragma once

#include "vit/models/families/vit.hpp"

namespace vit::detail {

struct DeitFamily : VitFamily {
  ModelDescription read_layers(const JsonValue& document) const override {
    ModelDescription model = VitFamily::read_layers(document);
    model.config.registers = 1;
    return model;
  }
  std::string tensor_name(std::string name, const ViTConfig& /*config*/) const override {
    name = renamed(std::move(name), {{"embeddings.distillation_token", "reg_token"},
                                     {"cls_classifier.", "head."},
                                     {"distillation_classifier.", "head_dist."}});
    return name_from_transformers(std::move(name), "deit.");
  }
  void read_head(ViTConfig& config, StoredWeights& weights) const override {
    if (weights.has("head_dist.weight")) config.pooling = Pooling::distilled;
  }
  std::string usual_processor() const override { return "DeiTImageProcessor"; }
};

}  // namespace vit::detail
