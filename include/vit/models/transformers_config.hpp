/// The configs and the tensor names of transformers' ViT and DINOv2. For `.impl.hpp` files alone.
#pragma once

#include "vit/models/model_files.hpp"
#include "vit/models/timm_config.hpp"

namespace vit {

/// transformers' wrapper saves a timm model with timm's config, and adds a "model_type" to it.
inline bool is_timm_config(const JsonValue& document) { return document.has("architecture"); }

namespace detail {

/// What an image processor's class does unless its file says otherwise.
inline Json processor_defaults(std::string_view type) {
  const auto is = [&](const std::string& family) {
    return type.starts_with(family + "ImageProcessor") || type == family + "FeatureExtractor";
  };
  const auto kind = [](int size, bool short_side, bool crop, int resample, const Json& mean,
                       const Json& deviation) {
    return Json{{"size", size},           {"default_to_square", !short_side},
                {"do_center_crop", crop}, {"crop_size", 224},
                {"resample", resample},   {"image_mean", mean},
                {"image_std", deviation}};
  };
  if (is("ViT")) return kind(224, false, false, 2, 0.5, 0.5);
  if (is("DeiT")) return kind(256, false, true, 3, 0.5, 0.5);
  if (is("Bit"))
    return kind(224, true, true, 3, {0.48145466, 0.4578275, 0.40821073},
                {0.26862954, 0.26130258, 0.27577711});
  return nullptr;
}

inline ImageSize read_height_and_width(const JsonValue& size) {
  if (!size.json().is_object()) return read_size(size);
  size.expect(size.gives("height") && size.gives("width"), "a height and a width");
  return {size["height"].as<int>(), size["width"].as<int>()};
}

inline void read_geometry(const JsonValue& settings, ModelDescription& model) {
  Preprocessing& preprocessing = model.info.preprocessing;
  const JsonValue size = settings["size"];
  const bool is_object = size.json().is_object();
  const bool short_side =
      is_object ? size.gives("shortest_edge")
                : size.json().is_number() && !settings["default_to_square"].as<bool>();
  const bool crops = settings["do_center_crop"].as<bool>();
  size.expect(!short_side || (crops && !(is_object && size.gives("longest_edge"))),
              "a height and a width, or a shortest edge with a centre crop");
  const ImageSize resized = short_side ? (is_object ? size["shortest_edge"] : size).as<int>()
                                       : read_height_and_width(size);
  model.input_size = crops ? read_height_and_width(settings["crop_size"]) : resized;
  const ImageSize kept = model.input_size;
  size.expect(std::min({resized.height, resized.width, kept.height, kept.width}) > 0 &&
                  kept.height * resized.width == kept.width * resized.height,
              "of the same shape as \"crop_size\"");

  preprocessing.resize = short_side ? ResizeMode::crop : ResizeMode::stretch;
  preprocessing.crop_share = static_cast<double>(kept.height) / static_cast<double>(resized.height);
  const auto comes_out_short = [&](Index crop, Index whole) {
    return static_cast<double>(crop) / preprocessing.crop_share < static_cast<double>(whole);
  };
  while (comes_out_short(kept.height, resized.height) || comes_out_short(kept.width, resized.width))
    preprocessing.crop_share = std::nextafter(preprocessing.crop_share, 0);
}

inline void read_normalization(const JsonValue& settings, ModelDescription& model) {
  const auto by_channel = [&](const char* key, double if_not_normalized) {
    const std::size_t channels = model.config.in_channels;
    if (!settings.value_or("do_normalize", true)) return std::vector(channels, if_not_normalized);
    return settings[key].json().is_array() ? settings[key].as_list<double>()
                                           : std::vector(channels, settings[key].as<double>());
  };
  Preprocessing& preprocessing = model.info.preprocessing;
  preprocessing.mean = by_channel("image_mean", 0);
  preprocessing.deviation = by_channel("image_std", 1);
  const double white =
      255 *
      (settings.value_or("do_rescale", true) ? settings.value_or("rescale_factor", 1.0 / 255) : 1);
  for (double& mean : preprocessing.mean) mean /= white;
  for (double& deviation : preprocessing.deviation) deviation /= white;
}

inline void read_preprocessor(const JsonValue& given, const Path& path,
                              const std::string& usual_type, ModelDescription& model) {
  const auto type =
      given.value_or("image_processor_type", given.value_or("feature_extractor_type", usual_type));
  Json merged = processor_defaults(type);
  require(!merged.is_null(), path, ": vit does not support the image processor ", to_text(type));
  for (const std::string& key : given.keys()) {
    if (key.starts_with("do_")) merged[key] = false;  // which null means here
    if (given.gives(key)) merged[key] = given[key].json();
  }
  const JsonValue settings(merged, text(path));
  settings.expect_if_given("do_resize", true);
  settings.expect_if_given("do_pad", false);

  constexpr Filter kPillowsNumbers[] = {Filter::nearest, Filter::lanczos, Filter::bilinear,
                                        Filter::bicubic};
  const int resample = settings["resample"].as<int>();
  settings["resample"].expect(resample >= 0 && resample <= 3,
                              "0 to 3: nearest, Lanczos, bilinear or bicubic");
  model.info.preprocessing.filter = kPillowsNumbers[resample];
  read_geometry(settings, model);
  read_normalization(settings, model);
}

}  // namespace detail

/// All but the head, whose presence only the tensors tell.
inline ModelDescription read_transformers_config(const JsonValue& document) {
  const auto type = document["model_type"].as<std::string>();
  const bool has_registers = type == "dinov2_with_registers";
  const bool is_dino = type == "dinov2" || has_registers;
  document["model_type"].expect(type == "vit" || is_dino, "vit, dinov2 or dinov2_with_registers");
  document.expect_if_given("hidden_act", "gelu");
  document.expect_if_given("use_swiglu_ffn", false);
  document.expect_if_given("apply_layernorm", true);
  document.expect_if_given("pruned_heads", Json::object());
  document.expect_if_given("quantization_config", nullptr);
  document.expect_if_given("is_causal", false);
  document.expect_if_given("transformers_weights", "model.safetensors");

  ModelDescription model;
  ViTConfig& config = model.config;
  config.num_classes = 0;
  config.patch_size = document.gives("patch_size") ? read_patch_size(document["patch_size"])
                      : type == "dinov2"           ? 14
                                                   : 16;
  model.input_size = document.gives("image_size") ? read_size(document["image_size"]) : 224;
  const auto whole_patches = [&](Index side) {
    return side / config.patch_size * config.patch_size;
  };
  model.input_size = {whole_patches(model.input_size.height),
                      whole_patches(model.input_size.width)};
  config.set_input_size(model.input_size);
  document.read("num_channels", config.in_channels);
  document.read("hidden_size", config.embed_dim);
  document.read("num_hidden_layers", config.depth);
  document.read("num_attention_heads", config.num_heads);
  document.read("hidden_dropout_prob", config.dropout);
  document.read("qkv_bias", model.qkv_bias);
  config.layer_norm_eps = document.value_or("layer_norm_eps", is_dino ? 1e-6 : 1e-12);
  if (is_dino) {
    document.read("mlp_ratio", config.mlp_ratio);
    document.read("drop_path_rate", config.drop_path);
    config.layer_scale = 1;
    if (has_registers) config.registers = document.value_or("num_register_tokens", 4);
  } else {
    config.mlp_dim = document.value_or("intermediate_size", 3072);
  }
  if (document.gives("id2label")) model.info.labels = detail::read_labels(document["id2label"]);
  model.info.position_filter = has_registers ? PositionFilter::antialiased : PositionFilter::plain;

  // What the published models of the family do, for a folder with no file that says.
  const std::vector<double> halves(std::clamp(config.in_channels, 0, ViTConfig::kLargestSize), 0.5);
  Preprocessing& preprocessing = model.info.preprocessing;
  preprocessing = {.resize = ResizeMode::stretch, .mean = halves, .deviation = halves};
  if (is_dino && config.in_channels == 3)
    preprocessing = {.filter = Filter::bicubic, .crop_share = 0.875};
  preprocessing.centring = Centring::transformers;
  return model;
}

/// timm's name for one of transformers' tensors, with Q, K and V as "attn.q" and so on. It is empty
/// for those that no output here depends on.
inline std::string name_from_transformers(std::string name) {
  for (const std::string_view wrapper : {"vit.", "dinov2.", "dinov2_with_registers."}) {
    if (name.starts_with(wrapper)) name.erase(0, wrapper.size());
  }
  if (name == "embeddings.mask_token" || name.starts_with("pooler.")) return "";
  static constexpr std::pair<std::string_view, std::string_view> kRenames[] = {
      {"embeddings.cls_token", "cls_token"},
      {"embeddings.register_tokens", "reg_token"},
      {"embeddings.position_embeddings", "pos_embed"},
      {"embeddings.patch_embeddings.projection.", "patch_embed.proj."},
      {"encoder.layer.", "blocks."},
      {"encoder.layers.", "blocks."},
      {"layers.", "blocks."},
      {"layernorm_before.", "norm1."},
      {"layernorm_after.", "norm2."},
      {"layernorm.", "norm."},
      {"attention.attention.query.", "attn.q."},
      {"attention.attention.key.", "attn.k."},
      {"attention.attention.value.", "attn.v."},
      {"attention.output.dense.", "attn.proj."},
      {"attention.q_proj.", "attn.q."},
      {"attention.k_proj.", "attn.k."},
      {"attention.v_proj.", "attn.v."},
      {"attention.o_proj.", "attn.proj."},
      {"intermediate.dense.", "mlp.fc1."},
      {"output.dense.", "mlp.fc2."},
      {"layer_scale1.lambda1", "ls1.gamma"},
      {"layer_scale2.lambda1", "ls2.gamma"},
      {"classifier.", "head."}};
  for (const auto& [theirs, ours] : kRenames) {
    if (const std::size_t at = name.find(theirs); at != std::string::npos)
      name.replace(at, theirs.size(), ours);
  }
  return name;
}

}  // namespace vit
