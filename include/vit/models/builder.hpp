#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "vit/models/summary.hpp"
#include "vit/models/vision_transformer.hpp"

namespace vit {

/// Describes a model, checks it and counts it before any weight is allocated. It reads
///
///     {"num_classes": 10, "architecture": "ViT-Base", "transformer_config": {"patch_size": 8}}
///
/// or a saved model's `config.json`. A key or a type that is wrong throws at once;
/// values that make no model are for `validate_config`.
class TransformerBuilder {
 public:
  explicit TransformerBuilder(const ViTConfig& config) : config_(config) {}

  /// The JSON must give "num_classes". What else it lacks comes from its "architecture", and then
  /// from `defaults`.
  static TransformerBuilder from_json(std::string_view json, const ViTConfig& defaults = {}) {
    return parse(json, "TransformerBuilder", defaults);
  }

  /// The same from a JSON library's value, such as `nlohmann::json`.
  template <class Value>
  requires requires(const Value& value) { value.dump(); }
  static TransformerBuilder from_json(const Value& json, const ViTConfig& defaults = {}) {
    return from_json(json.dump(), defaults);
  }

  VIT_API static TransformerBuilder from_file(const Path& file, const ViTConfig& defaults = {});

  const ViTConfig& config() const { return config_; }
  bool validate_config() const { return problems().empty(); }

  /// Why `validate_config` is false.
  std::vector<std::string> problems() const { return config_.problems(); }

  VisionTransformer build() const { return VisionTransformer(config_); }

  ParameterCount get_parameters_count() const {
    const ModelSummary summary = get_model_summary();
    return {summary.total_parameters, summary.trainable_parameters};
  }

  ModelSummary get_model_summary() const {
    return summarize(config_.checked("TransformerBuilder"));
  }

 private:
  VIT_API static TransformerBuilder parse(std::string_view json, const std::string& source,
                                          const ViTConfig& defaults);

  ViTConfig config_;
};

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/models/builder.impl.hpp"
#endif
