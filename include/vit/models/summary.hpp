#pragma once

#include <iomanip>
#include <ostream>
#include <string>
#include <vector>

#include "vit/core/format.hpp"
#include "vit/models/vision_transformer.hpp"

namespace vit {

struct LayerSummary {
  std::string name;
  Shape output;  ///< for one image
  Index parameters;
  double flops;
};

/// FLOPs are those of one image's GEMMs, at two a multiply-add, with every token going
/// through every block, as papers count them. Memory is that of the weights.
struct ModelSummary {
  std::string architecture{};
  Index total_parameters = 0;
  Index trainable_parameters = 0;
  double flops = 0;
  Index memory_fp32_bytes = 0;
  Index memory_fp16_bytes = 0;
  std::vector<LayerSummary> layers{};

  friend std::ostream& operator<<(std::ostream& out, const ModelSummary& summary) {
    const auto millions = [](double value) {
      return text(std::fixed, std::setprecision(2), value / 1e6);
    };
    const auto row = [&](const auto& name, const auto& output, const auto& parameters,
                         const auto& work) {
      out << text(std::left, std::setw(14), name, std::setw(14), output, std::right, std::setw(14),
                  parameters, std::setw(12), work, '\n');
    };
    out << summary.architecture << '\n';
    row("layer", "output", "parameters", "MFLOP");
    for (const LayerSummary& layer : summary.layers) {
      row(layer.name, text(layer.output), with_commas(layer.parameters), millions(layer.flops));
    }
    row("total", "", with_commas(summary.total_parameters), millions(summary.flops));
    row("trainable", "", with_commas(summary.trainable_parameters), "");
    return out << "weights: " << millions(static_cast<double>(summary.memory_fp32_bytes))
               << " MB in fp32, " << millions(static_cast<double>(summary.memory_fp16_bytes))
               << " MB in fp16\n";
  }
};

/// The name of the preset that has these blocks, or else a description.
inline std::string architecture_name(const ViTConfig& config) {
  for (const auto& [name, preset] : presets()) {
    if (preset.embed_dim == config.embed_dim && preset.depth == config.depth &&
        preset.num_heads == config.num_heads && preset.hidden_dim() == config.hidden_dim()) {
      return std::string(name);
    }
  }
  return text("ViT (", config, ")");
}

/// Counts the layers of an outline, so no weights are in memory.
inline ModelSummary summarize(const ViTConfig& config) {
  const VisionTransformer model = VisionTransformer::outline(config.checked("summarize"));
  ModelSummary summary{.architecture = architecture_name(config),
                       .total_parameters = model.get_parameters_count().total};
  const auto add = [&](std::string name, const Shape& output, const Layer& layer, Index tokens) {
    const Index parameters = count_parameters(layer.parameters()).total;
    summary.layers.push_back({std::move(name), output, parameters, layer.flops(tokens)});
    summary.flops += summary.layers.back().flops;
  };

  const Shape tokens{config.num_tokens(), config.embed_dim};
  const Stem& stem = model.stem();
  add("patch_embed", tokens.with(0, config.num_patches()), stem.patches, config.num_patches());
  add("cls + pos", tokens, stem.tokens, tokens[0]);
  if (stem.norm) add("norm_pre", tokens, *stem.norm, tokens[0]);
  for (int i = 0; i < config.depth; ++i)
    add(text("blocks.", i), tokens, model.encoder().blocks[i], tokens[0]);
  const Head& head = model.whole_head();
  add("norm", {config.pooled_dim()}, head.norm, 1);
  if (config.pooling == Pooling::attention)
    add("attn_pool", {config.pooled_dim()}, head.pooling(), tokens[0]);
  if (head.projection) add("projection", {config.feature_dim()}, *head.projection, 1);
  if (head.classifier) add("head", {config.num_classes}, *head.classifier, 1);
  if (head.second_classifier) add("head_dist", {config.num_classes}, *head.second_classifier, 1);

  summary.trainable_parameters = summary.total_parameters;
  summary.memory_fp32_bytes = 4 * summary.total_parameters;
  summary.memory_fp16_bytes = 2 * summary.total_parameters;
  return summary;
}

}  // namespace vit
