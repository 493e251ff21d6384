/// transformers' DINOv2, with or without registers.
#pragma once

#include "vit/models/families/transformers.hpp"

namespace vit::detail {

struct Dinov2Family : TransformersFamily {
  ModelDescription read_layers(const JsonValue& document) const override {
    const bool has_registers = document["model_type"].as<std::string>() == "dinov2_with_registers";
    ModelDescription model =
        read_transformers_config(document, {.patch_size = has_registers ? 16 : 14,
                                            .dropout = 0,
                                            .layer_norm_eps = 1e-6,
                                            .layer_scale = 1});
    document.read("mlp_ratio", model.config.mlp_ratio);
    document.read("drop_path_rate", model.config.drop_path);
    if (has_registers) model.config.registers = document.value_or("num_register_tokens", 4);
    if (has_registers) model.info.position_filter = PositionFilter::antialiased;
    if (document.value_or("use_swiglu_ffn", false)) use_swiglu(model.config, document);
    return model;
  }
  std::string tensor_name(std::string name, const ViTConfig& /*config*/) const override {
    name = renamed(std::move(name), {{"dinov2_with_registers.", "dinov2."},
                                     {"mlp.weights_in.", "mlp.fc1."},
                                     {"mlp.weights_out.", "mlp.fc2."}});
    return name_from_transformers(std::move(name), "dinov2.");
  }
  std::string usual_processor() const override { return "BitImageProcessor"; }
  void read_head(ViTConfig& config, StoredWeights& /*weights*/) const override {
    if (config.num_classes > 0) config.pooling = Pooling::class_and_mean;
  }

  /// The giant's MLP has three matrices, and so two thirds of the width.
  static void use_swiglu(ViTConfig& config, const JsonValue& document) {
    document.expect(config.problems().empty(), "a valid config: " + join(config.problems(), "; "));
    config.activation = Activation::silu;
    config.gated_mlp = true;
    config.mlp_dim = static_cast<int>(round_up(config.hidden_dim() * 2 / 3, 8));
  }
};

}  // namespace vit::detail
