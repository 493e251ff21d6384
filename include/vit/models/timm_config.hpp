/// timm's `config.json`. A model saved here has one too, with a key "vit" for what timm cannot say.
/// For `.impl.hpp` files alone.
#pragma once

#include "vit/io/json.hpp"
#include "vit/models/imagenet_labels.hpp"
#include "vit/models/timm_architectures.hpp"

namespace vit {

inline constexpr int kModelFormat = 1;

inline bool is_saved_config(const JsonValue& document) { return document.has("vit"); }

/// A size that is a number, or a list of the height and the width.
inline ImageSize read_size(const JsonValue& size) {
  if (!size.json().is_array()) return size.as<int>();
  const std::vector<int> sides = size.as_list<int>();
  size.expect(sides.size() == 2, "a number, or a height and a width");
  return {sides[0], sides[1]};
}

inline int read_patch_size(const JsonValue& size) {
  const ImageSize patch = read_size(size);
  size.expect(patch.height == patch.width && patch.height > 0, "a square");
  return static_cast<int>(patch.height);
}

namespace detail {

/// timm's `crop_mode`, in the order of `ResizeMode`. It knows nothing of digits.
inline constexpr std::string_view kCropModes[] = {"center", "squash", "border", "center"};

/// Calls `visit(timm's name, field)` for the fields that are plain arguments of timm's constructor.
template <class Config, class Visit>
void for_each_timm_argument(Config& config, const Visit& visit) {
  visit("in_chans", config.in_channels);
  visit("embed_dim", config.embed_dim);
  visit("depth", config.depth);
  visit("num_heads", config.num_heads);
  visit("mlp_ratio", config.mlp_ratio);
  visit("reg_tokens", config.registers);
  visit("pre_norm", config.pre_norm);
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

inline Json write_timm_arguments(ViTConfig config) {
  config.mlp_ratio = exact_mlp_ratio(config);
  Json arguments = {{"patch_size", config.patch_size}};
  arguments["img_size"] = config.image_width == 0 ? Json(config.image_size)
                                                  : Json{config.image_size, config.image_width};
  for_each_timm_argument(config, [&](const char* name, auto value) { arguments[name] = value; });
  if (config.layer_scale > 0) arguments["init_values"] = config.layer_scale;
  if (config.pooling == Pooling::mean || config.pooling == Pooling::mean_of_norms) {
    arguments["global_pool"] = "avg";
    arguments["fc_norm"] = config.pooling == Pooling::mean;
  }
  if (config.pooling == Pooling::class_and_mean)
    arguments["global_pool"] = config.pooling;  // so that timm refuses it, and does not guess
  return arguments;
}

inline Pooling read_timm_pooling(const JsonValue& document, const JsonValue& arguments) {
  const JsonValue& source = arguments.gives("global_pool") ? arguments : document;
  const auto pool = source.value_or<std::string>("global_pool", "token");
  if (pool == "avg")
    return arguments.value_or("fc_norm", true) ? Pooling::mean : Pooling::mean_of_norms;
  arguments.expect_if_given("fc_norm", false);
  if (pool == name_of(Pooling::class_and_mean)) return Pooling::class_and_mean;
  if (pool != "token") source["global_pool"].expect(false, R"("token" or "avg")");
  return Pooling::class_token;
}

inline void read_timm_arguments(const JsonValue& arguments, ModelDescription& model) {
  ViTConfig& config = model.config;
  // Read elsewhere; or seen in the tensors' shapes; or of no effect on a finished model.
  std::vector<std::string> known{
      "global_pool", "fc_norm",     "img_size",        "patch_size", "init_values",
      "qkv_bias",    "num_classes", "no_embed_class",  "drop_rate",  "patch_drop_rate",
      "weight_init", "fix_init",    "dynamic_img_size"};
  if (arguments.gives("img_size")) config.set_input_size(read_size(arguments["img_size"]));
  if (arguments.gives("patch_size")) config.patch_size = read_patch_size(arguments["patch_size"]);
  if (arguments.has("init_values")) config.layer_scale = arguments.value_or("init_values", 0.0);
  if (arguments.gives("mlp_ratio")) config.mlp_dim = 0;
  arguments.read("qkv_bias", model.qkv_bias);
  for_each_timm_argument(config, [&](const char* name, auto& field) {
    known.emplace_back(name);
    arguments.read(name, field);
  });
  static const Json defaults = {{"class_token", true},          {"pos_embed", "learn"},
                                {"final_norm", true},           {"proj_bias", true},
                                {"act_layer", "gelu"},          {"qk_norm", false},
                                {"pool_include_prefix", false}, {"scale_attn_norm", false},
                                {"scale_mlp_norm", false},      {"dynamic_img_pad", false}};
  for (const auto& [name, value] : defaults.items()) {
    known.push_back(name);
    arguments.expect_if_given(name, value);
  }
  arguments.expect_only(known);
}

inline Preprocessing read_timm_preprocessing(const JsonValue& settings) {
  Preprocessing preprocessing{.filter = settings.value_or("interpolation", Filter::bicubic),
                              .crop_share = settings.value_or("crop_pct", 0.875)};
  const auto* mode = std::find(std::begin(kCropModes), std::end(kCropModes),
                               settings.value_or<std::string>("crop_mode", "center"));
  if (mode == std::end(kCropModes)) settings["crop_mode"].expect(false, "center, squash or border");
  preprocessing.resize = static_cast<ResizeMode>(mode - std::begin(kCropModes));
  if (settings.gives("mean")) preprocessing.mean = settings["mean"].as_list<double>();
  if (settings.gives("std")) preprocessing.deviation = settings["std"].as_list<double>();
  return preprocessing;
}

/// A list of names, or an object from each class's number to its name.
inline std::vector<std::string> read_labels(const JsonValue& names) {
  if (names.json().is_array()) return names.as_list<std::string>();
  std::vector<std::string> labels(names.keys().size());
  for (std::size_t label = 0; label < labels.size(); ++label)
    labels[label] = names[std::to_string(label)].as<std::string>();
  return labels;
}

inline std::vector<std::string> read_timm_labels(const JsonValue& document, int classes) {
  if (!document.gives("label_names")) {
    const bool imagenet =
        classes == 1000 && document["pretrained_cfg"].value_or<std::string>("tag", "").find(
                               "in1k") != std::string::npos;
    return imagenet ? imagenet_labels() : numbered_labels(classes);
  }
  std::vector<std::string> labels = read_labels(document["label_names"]);
  if (document.gives("label_descriptions")) {
    const JsonValue descriptions = document["label_descriptions"];
    std::size_t bytes = 0;  // many labels could share one long description
    for (std::string& label : labels) {
      label = descriptions.value_or(label, label);
      descriptions.expect((bytes += label.size()) <= kMostJsonBytes,
                          "16 MiB at most for all labels");
    }
  }
  return labels;
}

inline void read_own_settings(const JsonValue& own, const JsonValue& arguments,
                              ModelDescription& model) {
  for (const char* site : {"pos_drop_rate", "attn_drop_rate"}) {
    if (arguments.has(site))
      arguments[site].expect(arguments[site].as<double>() == model.config.dropout,
                             "the same as the other rates");
  }
  own.read("layer_norm_eps", model.config.layer_norm_eps);
  own.read("mlp_dim", model.config.mlp_dim);
  if (model.config.mlp_dim != 0) own.read("mlp_ratio", model.config.mlp_ratio);
  own.read("position_filter", model.info.position_filter);
  own.read("centring", model.info.preprocessing.centring);
  if (own.value_or("digit", false)) model.info.preprocessing.resize = ResizeMode::digit;
}

}  // namespace detail

inline ModelDescription read_timm_config(const JsonValue& document) {
  if (is_saved_config(document)) expect_format(document["vit"], kModelFormat);
  ModelDescription model = detail::timm_architecture(document["architecture"]);
  ViTConfig& config = model.config;
  const JsonValue settings = document["pretrained_cfg"];
  const std::vector<int> input = settings["input_size"].as_list<int>();
  settings["input_size"].expect(input.size() == 3, "channels, height and width");
  config.in_channels = input[0];
  config.set_input_size({input[1], input[2]});
  config.num_classes = document.value_or("num_classes", settings.value_or("num_classes", 1000));

  static const Json none = Json::object();
  const JsonValue arguments =
      document.gives("model_args") ? document["model_args"] : JsonValue(none, "");
  detail::read_timm_arguments(arguments, model);
  config.pooling = detail::read_timm_pooling(document, arguments);
  model.info.preprocessing = detail::read_timm_preprocessing(settings);
  if (is_saved_config(document)) detail::read_own_settings(document["vit"], arguments, model);
  model.info.labels =
      detail::read_timm_labels(document, std::min(config.num_classes, ViTConfig::kLargestSize));
  model.input_size = arguments.value_or("dynamic_img_size", false) ? ImageSize(input[1], input[2])
                                                                   : config.input_size();
  return model;
}

inline Json write_timm_config(const ViTConfig& config, const ModelInfo& info) {
  const Preprocessing& preprocessing = info.preprocessing;
  // `model_args` overrides all that an architecture decides but its norms' eps.
  const bool has_clips_eps = static_cast<float>(config.layer_norm_eps) == 1e-5F;
  return {
      {"architecture", has_clips_eps ? "vit_base_patch16_clip_224" : "vit_base_patch16_224"},
      {"num_classes", config.num_classes},
      {"label_names", info.labels},
      {"model_args", detail::write_timm_arguments(config)},
      {"pretrained_cfg",
       {{"input_size", {config.in_channels, config.input_size().height, config.input_size().width}},
        {"fixed_input_size", true},
        {"interpolation", preprocessing.filter},
        {"crop_pct", preprocessing.crop_share},
        {"crop_mode", detail::kCropModes[static_cast<int>(preprocessing.resize)]},
        {"mean", preprocessing.mean},
        {"std", preprocessing.deviation},
        {"num_classes", config.num_classes},
        {"first_conv", "patch_embed.proj"},
        {"classifier", "head"}}},
      {"vit",
       {{"format_version", kModelFormat},
        {"layer_norm_eps", config.layer_norm_eps},
        {"mlp_dim", config.mlp_dim},
        {"mlp_ratio", config.mlp_ratio},
        {"position_filter", info.position_filter},
        {"centring", preprocessing.centring},
        {"digit", preprocessing.resize == ResizeMode::digit}}}};
}

}  // namespace vit
