#pragma once

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>
#include <vector>

#include "vit/models/summary.hpp"
#include "vit/models/vision_transformer.hpp"

#ifdef VIT_DEFINE_MODELS
#include "vit/models/families/timm.hpp"
#endif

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

#ifdef VIT_DEFINE_MODELS
namespace detail {

inline bool is_word(const JsonValue& value, std::string_view word) {
  const auto given = value.as<std::string>();
  return std::equal(
      given.begin(), given.end(), word.begin(), word.end(),
      [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); });
}

inline Preset find_preset(const JsonValue& name) {
  std::vector<std::string_view> names;
  for (const Preset& preset : presets()) {
    if (is_word(name, preset.name)) return preset;
    names.push_back(preset.name);
  }
  name.expect(false, "one of " + join(names));
  return {};
}

/// Reads "transformer_config". A field that the document gives at its top too must agree.
inline void read_fields(const JsonValue& fields, const JsonValue& document, ViTConfig& config) {
  if (fields.has("mlp_ratio")) config.mlp_dim = 0;
  ViTConfig::for_each_field(config, [&]<class T>(const char* name, T field) {
    if (fields.has(name) && document.has(name)) {
      fields[name].expect(fields[name].as<T>() == field, text(field, ", as at the top"));
    }
  });
  fields.read_fields(config);
}

}  // namespace detail

VIT_API TransformerBuilder TransformerBuilder::from_file(const Path& file,
                                                         const ViTConfig& defaults) {
  return parse(read_file(file, kMostJsonBytes), text(file), defaults);
}

VIT_API TransformerBuilder TransformerBuilder::parse(std::string_view json,
                                                     const std::string& source,
                                                     const ViTConfig& defaults) {
  const Json parsed = parse_json(json, source);
  const JsonValue document(parsed, source);
  if (detail::is_saved_config(document))
    return TransformerBuilder(detail::read_timm_config(document).config);

  document.expect_only({"num_classes", "model_type", "architecture", "image_size", "in_channels",
                        "transformer_config"});
  if (document.has("model_type")) {
    document["model_type"].expect(detail::is_word(document["model_type"], "Transformer"),
                                  "\"Transformer\"");
  }

  ViTConfig config = defaults;
  if (document.has("architecture")) {
    const ViTConfig preset = detail::find_preset(document["architecture"]).config;
    config.embed_dim = preset.embed_dim;
    config.depth = preset.depth;
    config.num_heads = preset.num_heads;
    config.mlp_ratio = preset.mlp_ratio;
    config.mlp_dim = preset.mlp_dim;
  }
  config.num_classes = document["num_classes"].as<int>();
  document.read("image_size", config.image_size);
  document.read("in_channels", config.in_channels);
  if (document.has("transformer_config"))
    detail::read_fields(document["transformer_config"], document, config);
  return TransformerBuilder(config);
}

#endif

}  // namespace vit
