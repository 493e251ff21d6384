/// The LoRA adapters of any layer or model.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "vit/nn/linear.hpp"

namespace vit {

/// Every `Linear` at any depth, in an order that models of one structure share.
inline std::vector<Linear*> linear_layers(const Layer& model) {
  std::vector<Linear*> found;
  model.visit([&](Layer& layer) {
    if (auto* linear = dynamic_cast<Linear*>(&layer)) found.push_back(linear);
  });
  return found;
}

/// The options of the model's first adapter, if it has one.
inline std::optional<LoraOptions> lora_options(const Layer& model) {
  for (const Linear* linear : linear_layers(model)) {
    if (linear->lora()) return linear->lora()->options;
  }
  return std::nullopt;
}

/// Adds each adapter to its weight, and removes it. What is frozen stays so.
inline void merge_lora(Layer& model) {
  for (Linear* linear : linear_layers(model)) linear->merge_lora();
}

/// The parameters that the model would have after `merge_lora`. Merged weights are new, and on
/// the host.
inline Parameters merged_parameters(const Layer& model) {
  std::unordered_map<const void*, const Linear*> layer_of;
  for (const Linear* linear : linear_layers(model)) {
    if (const std::optional<LoraAdapter>& lora = linear->lora()) {
      for (const Parameter& own : {linear->weight(), lora->a, lora->b})
        layer_of[own.identity()] = linear;
    }
  }
  Parameters merged;
  for (const Parameter& parameter : model.parameters()) {
    const auto found = layer_of.find(parameter.identity());
    if (found == layer_of.end()) {
      merged.push_back(parameter);
    } else if (const Linear& linear = *found->second; found->first == linear.weight().identity()) {
      merged.push_back(Parameter(linear.merged_weight().to(Device::cpu())).named(parameter.name()));
    }
  }
  return merged;
}

}  // namespace vit
