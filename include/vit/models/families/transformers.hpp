/// What the families that transformers saves have in common: the image processor, most of the
/// config and most tensor names.
#pragma once

#include "vit/models/families/family.hpp"

namespace vit::detail {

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
  if (is("Siglip")) return kind(224, false, false, 3, 0.5, 0.5);
  if (is("DINOv3ViT"))
    return kind(224, false, false, 2, {0.485, 0.456, 0.406}, {0.229, 0.224, 0.225});
  if (is("Bit") || is("CLIP"))
    return kind(224, true, true, 3, {0.48145466, 0.4578275, 0.40821073},
                {0.26862954, 0.26130258, 0.27577711});
  return nullptr;
}

inline ImageSize read_height_and_width(const JsonValue& size) {
  if (!size.json().is_object()) return read_size(size);
  size.expect(size.gives("height") && size.gives("width"), "a height and a width");
  return {size["height"].as<int>(), size["width"].as<int>()};
}

/// Returns the model's input size.
inline ImageSize read_geometry(const JsonValue& settings, Preprocessing& preprocessing) {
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
  const ImageSize kept = crops ? read_height_and_width(settings["crop_size"]) : resized;
  size.expect(std::min({resized.height, resized.width, kept.height, kept.width}) > 0 &&
                  kept.height * resized.width == kept.width * resized.height,
              "of the same shape as \"crop_size\"");

  preprocessing.resize = short_side ? ResizeMode::crop : ResizeMode::stretch;
  preprocessing.set_crop(kept, resized);
  return kept;
}

inline void read_normalization(const JsonValue& settings, std::size_t channels,
                               Preprocessing& preprocessing) {
  const auto by_channel = [&](const char* key, double if_not_normalized) {
    if (!settings.value_or("do_normalize", true)) return std::vector(channels, if_not_normalized);
    return settings[key].json().is_array() ? settings[key].as_list<double>()
                                           : std::vector(channels, settings[key].as<double>());
  };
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
  settings.expect_if_given("use_square_size", false);

  constexpr Filter kPillowsNumbers[] = {Filter::nearest, Filter::lanczos, Filter::bilinear,
                                        Filter::bicubic};
  const int resample = settings["resample"].as<int>();
  settings["resample"].expect(resample >= 0 && resample <= 3,
                              "0 to 3: nearest, Lanczos, bilinear or bicubic");
  Preprocessing preprocessing{.filter = kPillowsNumbers[resample],
                              .centring = Centring::transformers};
  preprocessing.resizes_floats = type.starts_with("DINOv3ViT");
  model.set_input_size(read_geometry(settings, preprocessing));
  read_normalization(settings, model.config.in_channels, preprocessing);
  model.info.preprocessing = preprocessing;
}

inline Activation read_activation(const JsonValue& name) {
  using enum Activation;
  constexpr std::pair<std::string_view, Activation> kNames[] = {
      {"gelu", gelu},          {"gelu_pytorch_tanh", gelu_tanh},
      {"gelu_new", gelu_tanh}, {"quick_gelu", quick_gelu},
      {"silu", silu},          {"swish", silu}};
  for (const auto& [known, activation] : kNames) {
    if (name.as<std::string>() == known) return activation;
  }
  name.expect(false, R"("gelu", "gelu_pytorch_tanh", "quick_gelu" or "silu")");
  return gelu;
}

/// Reads the keys that all these families have. `config` holds a family's defaults for them.
inline ModelDescription read_transformers_config(const JsonValue& document, ViTConfig config) {
  document.expect_if_given("apply_layernorm", true);
  document.expect_if_given("pruned_heads", Json::object());
  document.expect_if_given("is_causal", false);

  ModelDescription model;
  if (document.gives("patch_size")) config.patch_size = read_patch_size(document["patch_size"]);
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
  if (config.mlp_dim != 0) config.mlp_dim = document.value_or("intermediate_size", config.mlp_dim);
  if (document.gives("hidden_act")) config.activation = read_activation(document["hidden_act"]);
  if (!document.value_or("qkv_bias", true)) model.drop_qkv_bias();
  config.layer_norm_eps = document.value_or("layer_norm_eps", config.layer_norm_eps);
  config.num_classes = 0;  // only the tensors tell whether there is a head
  model.config = config;
  model.info.position_filter = PositionFilter::plain;
  return model;
}

/// A model with a head keeps its backbone under the attribute `backbone`.
inline std::string name_from_transformers(std::string name, std::string_view backbone) {
  if (name.starts_with(backbone)) name.erase(0, backbone.size());
  if (name == "embeddings.mask_token" || name.starts_with("pooler.")) return "";
  return renamed(std::move(name), {{"embeddings.cls_token", "cls_token"},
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
                                   {"layer_scale1.lambda1", "ls1.gamma"},
                                   {"layer_scale2.lambda1", "ls2.gamma"},
                                   {"mlp.gate_proj.", "mlp.fc1_g."},
                                   {"mlp.up_proj.", "mlp.fc1_x."},
                                   {"mlp.down_proj.", "mlp.fc2."},
                                   {"intermediate.dense.", "mlp.fc1."},
                                   {"output.dense.", "mlp.fc2."},
                                   {"classifier.", "head."}});
}

struct TransformersFamily : Family {
  /// What `config.json` says of the layers.
  virtual ModelDescription read_layers(const JsonValue& document) const = 0;

  /// The image processor's class, if its file names none.
  virtual std::string usual_processor() const = 0;

  /// Sets what the tensors tell of the pooling and the projection. `num_classes` is known.
  virtual void read_head(ViTConfig& /*config*/, StoredWeights& /*weights*/) const {}

  ModelDescription read_config(const JsonValue& document) const final {
    document.expect_if_given("quantization_config", nullptr);
    document.expect_if_given("transformers_weights", "model.safetensors");
    ModelDescription model = read_layers(document);
    if (document.gives("id2label")) model.info.labels = read_labels(document["id2label"]);
    model.info.problem_type = document.value_or("problem_type", ProblemType::single_label);
    return model;
  }

  void complete(ModelDescription& model, const ModelFiles& files,
                StoredWeights& weights) const final {
    if (weights.has("head.weight"))
      model.config.num_classes = std::min(weights.rows("head.weight"), ViTConfig::kLargestSize);
    read_head(model.config, weights);
    if (model.info.labels.empty() || model.config.num_classes == 0)
      model.info.labels = numbered_labels(model.config.num_classes);
    const std::string usual_type = usual_processor();
    for (const std::string name : {kProcessorFile, kPreprocessorFile}) {
      if (!files.has(name)) continue;
      const InputFile bytes = files.open(name);
      const JsonFile file(bytes);
      if (file.root().gives("image_processor"))
        return read_preprocessor(file.root()["image_processor"], bytes.path(), usual_type, model);
      if (name == kPreprocessorFile)
        read_preprocessor(file.root(), bytes.path(), usual_type, model);
    }
  }

  void fetch_other_files(FetchFile fetch) const override { fetch_processor(fetch); }

  static void fetch_processor(FetchFile fetch) {
    const std::optional<Path> processor = fetch(kProcessorFile);
    const auto has_settings = [](const JsonFile& json) {
      return json.root().gives("image_processor");
    };
    if (!processor || !has_settings(JsonFile(InputFile(*processor)))) fetch(kPreprocessorFile);
  }
};

}  // namespace vit::detail
