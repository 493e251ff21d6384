#pragma once

#include <iomanip>
#include <ostream>
#include <string>
#include <vector>

#include "vit/core/format.hpp"
#include "vit/models/config.hpp"

namespace vit {

struct LayerSummary {
  std::string name;
  Shape output;  ///< for one image
  Index parameters;
  double flops;
};

/// FLOPs are those of one image's matrix products, at two a multiply-add, with every token going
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

/// Counts from the config alone, with no weights in memory.
inline ModelSummary summarize(const ViTConfig& config) {
  const Index width = config.checked("summarize").embed_dim;
  const Index hidden = config.hidden_dim();
  const Index tokens = config.num_tokens();
  const Index patch = Index{config.in_channels} * config.patch_size * config.patch_size;
  const Index classes = config.num_classes;

  ModelSummary summary{.architecture = architecture_name(config)};
  const auto add = [&](std::string name, const Shape& output, Index parameters, Index rows,
                       Index per_row) {
    const double flops = 2 * static_cast<double>(rows) * static_cast<double>(per_row);
    summary.layers.push_back({std::move(name), output, parameters, flops});
    summary.total_parameters += parameters;
    summary.flops += flops;
  };
  const Index patches = config.num_patches();
  add("patch_embed", {patches, width}, (patch + (config.pre_norm ? 0 : 1)) * width, patches,
      patch * width);
  add("cls + pos", {tokens, width}, (config.prefix_tokens() + tokens) * width, 0, 0);
  if (config.pre_norm) add("norm_pre", {tokens, width}, 2 * width, 0, 0);
  const Index block_weights = width * (4 * width + 2 * hidden);
  // Two norms, four biases and any LayerScales.
  const Index block_vectors = (config.layer_scale > 0 ? 11 : 9) * width + hidden;
  for (int block = 0; block < config.depth; ++block) {
    add(text("blocks.", block), {tokens, width}, block_weights + block_vectors, tokens,
        block_weights + 2 * tokens * width);
  }
  const Index features = config.feature_dim();
  add("norm", {features}, 2 * width, 0, 0);
  if (classes > 0) add("head", {classes}, (features + 1) * classes, 1, features * classes);

  summary.trainable_parameters = summary.total_parameters;
  summary.memory_fp32_bytes = 4 * summary.total_parameters;
  summary.memory_fp16_bytes = 2 * summary.total_parameters;
  return summary;
}

}  // namespace vit
