/// A saved model's `config.json`, which timm reads too. For `.impl.hpp` files alone.
#pragma once

#include "vit/io/json.hpp"
#include "vit/models/config.hpp"

namespace vit {

inline constexpr int kFormatVersion = 1;

inline void expect_known_format(const JsonValue& version) {
  version.expect(version.as<int>() == kFormatVersion,
                 text(kFormatVersion, " for this version of vit"));
}

namespace detail {

/// Calls `visit(timm's name, field)` for the fields that are arguments of timm's constructor.
template <class Config, class Visit>
void for_each_timm_argument(Config& config, const Visit& visit) {
  visit("img_size", config.image_size);
  visit("patch_size", config.patch_size);
  visit("in_chans", config.in_channels);
  visit("embed_dim", config.embed_dim);
  visit("depth", config.depth);
  visit("num_heads", config.num_heads);
  visit("mlp_ratio", config.mlp_ratio);
  visit("drop_path_rate", config.drop_path);
  for (const char* site : {"pos_drop_rate", "attn_drop_rate", "proj_drop_rate"})
    visit(site, config.dropout);
}

/// A ratio from which timm's `int(embed_dim * mlp_ratio)` gets the right width.
inline double exact_mlp_ratio(const ViTConfig& config) {
  if (config.mlp_dim == 0) return config.mlp_ratio;
  const double ratio = 1.0 * config.mlp_dim / config.embed_dim;
  return config.embed_dim * ratio >= config.mlp_dim ? ratio
                                                    : (config.mlp_dim + 0.5) / config.embed_dim;
}

}  // namespace detail

/// The config as timm's `model_args`. Equal models give equal arguments.
inline Json timm_arguments(ViTConfig config) {
  config.mlp_ratio = detail::exact_mlp_ratio(config);
  Json arguments;
  detail::for_each_timm_argument(config,
                                 [&](const char* name, auto value) { arguments[name] = value; });
  return arguments;
}

inline Json write_saved_config(const ViTConfig& config, const ModelInfo& info) {
  return {{"architecture", "vit_base_patch16_224"},  // `model_args` overrides all of its sizes
          {"num_classes", config.num_classes},
          {"label_names", info.labels},
          {"model_args", timm_arguments(config)},
          {"pretrained_cfg",
           {{"input_size", {config.in_channels, config.image_size, config.image_size}},
            {"fixed_input_size", true},
            {"interpolation", "bilinear"},
            {"crop_pct", 1.0},
            {"crop_mode", "center"},
            {"mean", info.mean},
            {"std", info.deviation},
            {"num_classes", config.num_classes},
            {"first_conv", "patch_embed.proj"},
            {"classifier", "head"}}},
          {"vit",
           {{"format_version", kFormatVersion},
            {"layer_norm_eps", config.layer_norm_eps},
            {"mlp_dim", config.mlp_dim},
            {"mlp_ratio", config.mlp_ratio}}}};
}

inline bool is_saved_config(const JsonValue& document) { return document.has("vit"); }

inline ViTConfig read_saved_config(const JsonValue& document) {
  expect_known_format(document["vit"]["format_version"]);
  ViTConfig config{.dropout = 0};
  config.num_classes = document["num_classes"].as<int>();

  const JsonValue arguments = document["model_args"];
  std::vector<std::string> known;
  detail::for_each_timm_argument(config, [&](const char* name, auto& field) {
    known.emplace_back(name);
    arguments.read(name, field);
  });
  arguments.expect_only(known);
  detail::for_each_timm_argument(config, [&]<class T>(const char* name, T value) {
    if (arguments.has(name))
      arguments[name].expect(arguments[name].as<T>() == value, "the same as the other rates");
  });

  const JsonValue own = document["vit"];
  own.read("layer_norm_eps", config.layer_norm_eps);
  own.read("mlp_dim", config.mlp_dim);
  if (config.mlp_dim != 0) own.read("mlp_ratio", config.mlp_ratio);
  return config;
}

inline ModelInfo read_saved_info(const JsonValue& document) {
  const JsonValue preprocessing = document["pretrained_cfg"];
  return {document["label_names"].as_list<std::string>(), preprocessing["mean"].as_list<double>(),
          preprocessing["std"].as_list<double>()};
}

}  // namespace vit
