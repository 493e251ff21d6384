/// timm's checkpoints. A model saved here is one too, with a key "vit" for what timm cannot say.
#pragma once

#include "vit/models/families/timm_arguments.hpp"
#include "vit/models/imagenet_labels.hpp"
#include "vit/models/weight_loader.hpp"

namespace vit::detail {

/// Format 2 adds "problem_type", models with no preprocessing, int8 weights, and the encoders that
/// are no plain ViT.
inline constexpr int kModelFormat = 2;

inline bool is_saved_config(const JsonValue& document) { return document.has("vit"); }

/// timm's `crop_mode`, in the order of `ResizeMode`. It knows nothing of digits.
inline constexpr std::string_view kCropModes[] = {"center", "squash", "border", "center"};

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
  own.read("drops_edges", model.config.drops_edges);
  own.read("layer_norm_eps", model.config.layer_norm_eps);
  own.read("mlp_dim", model.config.mlp_dim);
  if (model.config.mlp_dim != 0 || model.config.gated_mlp)
    own.read("mlp_ratio", model.config.mlp_ratio);
  own.read("position_filter", model.info.position_filter);
  if (!own.value_or("has_preprocessing", true)) model.info.preprocessing.reset();
  if (std::optional<Preprocessing>& preprocessing = model.info.preprocessing) {
    own.read("resizes_floats", preprocessing->resizes_floats);
    own.read("centring", preprocessing->centring);
    if (own.value_or("digit", false)) preprocessing->resize = ResizeMode::digit;
  }
}

inline ModelDescription read_timm_config(const JsonValue& document) {
  if (is_saved_config(document)) expect_format(document["vit"], kModelFormat);
  TimmArchitecture timm = timm_architecture(document["architecture"]);
  if (document.gives("global_pool")) timm.arguments["global_pool"] = document["global_pool"].json();
  if (document.gives("model_args")) {
    const JsonValue given = document["model_args"];
    for (const std::string& key : given.keys()) timm.arguments[key] = given[key].json();
  }
  if (timm.arguments["global_pool"].is_null()) timm.arguments["global_pool"] = "token";
  const JsonValue arguments = document.in_place_of("model_args", timm.arguments);

  ModelDescription model;
  ViTConfig& config = model.config;
  const JsonValue settings = document["pretrained_cfg"];
  const std::vector<int> input = settings["input_size"].as_list<int>();
  settings["input_size"].expect(input.size() == 3, "channels, height and width");
  config.in_channels = input[0];
  config.set_input_size({input[1], input[2]});
  config.num_classes = document.value_or("num_classes", settings.value_or("num_classes", 1000));
  read_timm_arguments(arguments, timm, model);
  config.pooling =
      read_timm_pooling(arguments["global_pool"], arguments, timm.is_eva(), config.prefix_tokens());
  if (timm.model_class == TimmArchitecture::Class::distilled) {
    arguments.expect_if_given("global_pool", "token");
    arguments.expect_if_given("reg_tokens", 0);
    config.pooling = Pooling::distilled;
    config.registers = 1;
  }
  if (arguments.has(kOwnArgument)) arguments[kOwnArgument].read_fields(config);

  model.info.preprocessing = read_timm_preprocessing(settings);
  if (is_saved_config(document)) read_own_settings(document["vit"], arguments, model);
  model.info.labels =
      read_timm_labels(document, std::min(config.num_classes, ViTConfig::kLargestSize));
  model.info.problem_type = document.value_or("problem_type", ProblemType::single_label);
  model.set_input_size(arguments.value_or("dynamic_img_size", false) ? ImageSize(input[1], input[2])
                                                                     : config.input_size());
  return model;
}

/// The fields in which `config` differs from `other`.
inline Json differences(const ViTConfig& config, const ViTConfig& other) {
  Json found;
  ViTConfig::for_each_field(config, [&](const char* name, auto value) { found[name] = value; });
  ViTConfig::for_each_field(other, [&](const char* name, auto value) {
    if (found[name] == Json(value)) found.erase(name);
  });
  return found;
}

inline bool fits_format_1(const ViTConfig& config, const ModelInfo& info) {
  bool is_plain = config.pooling <= Pooling::class_and_mean;
  const Json unusual = differences(config, {});
  ViTConfig::for_each_variant(config,
                              [&](const char* name, auto) { is_plain &= !unusual.contains(name); });
  return is_plain && info.preprocessing && !info.preprocessing->resizes_floats &&
         info.problem_type == ProblemType::single_label;
}

inline void write_timm_preprocessing(const Preprocessing& preprocessing, Json& json) {
  json["pretrained_cfg"].update({{"interpolation", preprocessing.filter},
                                 {"crop_pct", preprocessing.crop_share},
                                 {"crop_mode", kCropModes[static_cast<int>(preprocessing.resize)]},
                                 {"mean", preprocessing.mean},
                                 {"std", preprocessing.deviation}});
  json["vit"].update(
      {{"centring", preprocessing.centring}, {"digit", preprocessing.resize == ResizeMode::digit}});
  if (preprocessing.resizes_floats) json["vit"]["resizes_floats"] = true;
}

inline Json write_timm_config(const ViTConfig& config, const ModelInfo& info,
                              bool int8_weights = false) {
  const Json name = timm_name_for(config);
  Json json = {
      {"architecture", name},
      {"num_classes", config.num_classes},
      {"model_args", write_timm_arguments(config, timm_architecture({name, ""}))},
      {"pretrained_cfg",
       {{"input_size", {config.in_channels, config.input_size().height, config.input_size().width}},
        {"fixed_input_size", true},
        {"num_classes", config.num_classes},
        {"first_conv", "patch_embed.proj"},
        {"classifier",
         config.pooling == Pooling::distilled ? Json{"head", "head_dist"} : Json("head")}}},
      {"vit",
       {{"format_version", fits_format_1(config, info) && !int8_weights ? 1 : kModelFormat},
        {"layer_norm_eps", config.layer_norm_eps},
        {"mlp_dim", config.mlp_dim},
        {"mlp_ratio", config.mlp_ratio},
        {"position_filter", info.position_filter}}}};
  if (config.drops_edges) json["vit"]["drops_edges"] = true;
  // What does not come back from the arguments, timm cannot express.
  Json lost = differences(config, read_timm_config({json, "save"}).config);
  lost.erase("image_width");  // which may only repeat the height
  if (!lost.empty()) json["model_args"][kOwnArgument] = lost;
  if (int8_weights) json["model_args"][kInt8Argument] = true;

  json["label_names"] = info.labels;
  if (info.problem_type != ProblemType::single_label) json["problem_type"] = info.problem_type;
  if (info.preprocessing) {
    write_timm_preprocessing(*info.preprocessing, json);
  } else {
    json["vit"]["has_preprocessing"] = false;
  }
  return json;
}

/// A model's weights, named and divided as in the class that `timm_name_for` chooses.
inline NamedTensors timm_tensors(const Parameters& parameters, const ViTConfig& config) {
  const Json architecture = timm_name_for(config);
  const TimmArchitecture timm = timm_architecture({architecture, ""});
  NamedTensors tensors;
  for (const auto& [own_name, tensor] : named_weights(parameters)) {
    std::string name = own_name;
    if (timm.is_eva()) name = renamed(name, {{"ls1.gamma", "gamma_1"}, {"ls2.gamma", "gamma_2"}});
    if (timm.model_class == TimmArchitecture::Class::distilled)
      name = renamed(name, {{"reg_token", "dist_token"}});
    const bool is_apart = name.starts_with("attn_pool.") ||
                          (timm.is_eva() && config.mlp_norm && name.find("mlp.fc1") != name.npos);
    if (!is_apart) {
      tensors[name] = tensor;
      continue;
    }
    for (const auto& [part, rows] : parts_of(name, tensor.dim(0), config))
      tensors[part] = tensor.slice(rows.begin, rows.end);
  }
  return tensors;
}

struct TimmFamily : Family {
  ModelDescription read_config(const JsonValue& document) const override {
    return read_timm_config(document);
  }
  std::string tensor_name(std::string name, const ViTConfig& /*config*/) const override {
    return renamed(std::move(name), {{"timm_model.", ""},  // as transformers' wrapper saves it
                                     {"dist_token", "reg_token"},
                                     {"attn.q_proj.", "attn.q."},
                                     {"attn.k_proj.", "attn.k."},
                                     {"attn.v_proj.", "attn.v."},
                                     {"attn.q_bias", "attn.q.bias"},
                                     {"attn.v_bias", "attn.v.bias"},
                                     {"gamma_1", "ls1.gamma"},
                                     {"gamma_2", "ls2.gamma"}});
  }
};

}  // namespace vit::detail
