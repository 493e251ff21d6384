#pragma once

#include <algorithm>
#include <cctype>

#include "vit/models/builder.hpp"
#include "vit/models/timm_config.hpp"

namespace vit {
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
  std::vector<std::string> known;
  ViTConfig::for_each_field(config, [&]<class T>(const char* name, T& field) {
    known.emplace_back(name);
    if (fields.has(name) && document.has(name)) {
      fields[name].expect(fields[name].as<T>() == field, text(field, ", as at the top"));
    }
    fields.read(name, field);
  });
  fields.expect_only(known);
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
  if (is_saved_config(document)) return TransformerBuilder(read_timm_config(document).config);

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

}  // namespace vit
