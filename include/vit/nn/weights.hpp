/// The weights of any layer as one safetensors file, under the names that `parameters()` gives.
#pragma once

#include <string>

#include "vit/io/safetensors.hpp"
#include "vit/nn/layer.hpp"

namespace vit {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kWeightsFile = "model.safetensors";

/// The metadata by which transformers knows that it can read a file.
inline Metadata pytorch_layout() { return {{"format", "pt"}}; }

inline NamedTensors named_weights(const Parameters& parameters, const std::string& prefix = "") {
  NamedTensors weights;
  for (const Parameter& parameter : parameters) {
    const bool is_new = weights.emplace(prefix + parameter.name(), parameter.value()).second;
    require(is_new, "two parameters of the model have the name ", parameter.name());
  }
  return weights;
}

inline NamedTensors named_weights(const Layer& model, const std::string& prefix = "") {
  return named_weights(model.parameters(), prefix);
}

inline void save_weights(const Layer& model, const Path& path, DType dtype = DType::f32) {
  AtomicFile file(path);
  write_safetensors(file, named_weights(model), pytorch_layout(), dtype);
  file.commit();
}

/// The file must hold exactly the model's tensors. If it does not, the model stays as it was.
inline void load_weights(Layer& model, const Path& path) {
  SafetensorsFile(path).read_into(named_weights(model));
  for (const Parameter& parameter : model.parameters()) parameter.mark_loaded();
}

}  // namespace vit
