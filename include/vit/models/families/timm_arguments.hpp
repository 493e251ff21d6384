/// Between a `ViTConfig` and the arguments of timm's classes `VisionTransformer` and `Eva`.
#pragma once

#include "vit/models/families/family.hpp"
#include "vit/models/families/timm_architecture.hpp"

namespace vit::detail {

// timm refuses a model with either of these arguments, and so does not run it wrongly.
inline constexpr const char* kInt8Argument = "vit_int8_weights";
inline constexpr const char* kOwnArgument = "vit_only";  ///< the fields that timm cannot express

/// Calls `visit(timm's name, field)` for the fields that are arguments as they are.
template <class Config, class Visit>
void for_each_timm_argument(Config& config, bool eva, const Visit& visit) {
  visit("in_chans", config.in_channels);
  visit("embed_dim", config.embed_dim);
  visit("depth", config.depth);
  visit("num_heads", config.num_heads);
  visit("mlp_ratio", config.mlp_ratio);
  visit(eva ? "num_reg_tokens" : "reg_tokens", config.registers);
  visit(eva ? "use_pre_transformer_norm" : "pre_norm", config.pre_norm);
  visit("drop_path_rate", config.drop_path);
  for (const char* site : {"pos_drop_rate", "attn_drop_rate", "proj_drop_rate"})
    visit(site, config.dropout);
  visit("class_token", config.class_token);
  visit(eva ? "scale_mlp" : "scale_mlp_norm", config.mlp_norm);
  visit(eva ? "scale_attn_inner" : "scale_attn_norm", config.attention_norm);
  if (!eva) return visit("act_layer", config.activation);
  visit("swiglu_mlp", config.gated_mlp);
  visit("use_abs_pos_emb", config.position_table);
}

inline Pooling read_timm_pooling(const JsonValue& pool, const JsonValue& arguments, bool eva,
                                 Index prefix_tokens) {
  const std::string fc_norm = eva ? "use_fc_norm" : "fc_norm";
  const auto name = pool.as<std::string>();
  // Attention pooling sees every token here, as it does in `Eva`.
  const bool sees_prefix = name == "map" && !eva;
  if (prefix_tokens > 0 && (sees_prefix || arguments.has("pool_include_prefix"))) {
    arguments["pool_include_prefix"].expect(
        arguments.value_or("pool_include_prefix", false) == sees_prefix, to_text(sees_prefix));
  }
  if (name == "avg")
    return arguments.value_or(fc_norm, true) ? Pooling::mean : Pooling::mean_of_norms;
  arguments.expect_if_given(fc_norm, false);
  if (name == "map") return Pooling::attention;
  if (name == name_of(Pooling::class_and_mean)) return Pooling::class_and_mean;
  pool.expect(name == "token", R"("token", "avg" or "map")");
  return Pooling::class_token;
}

inline void read_timm_rope(const JsonValue& arguments, ViTConfig& config) {
  if (!arguments.value_or("use_rot_pos_emb", false)) return;
  const auto type = arguments.value_or<std::string>("rope_type", "cat");
  const bool halves = type == "dinov3";
  if (!halves) arguments.expect_if_given("rope_type", "cat");
  if (arguments.value_or("rope_rotate_half", false) != halves)
    arguments["rope_rotate_half"].expect(false, text(to_text(halves), " for this rope_type"));
  config.rope = halves ? RopeKind::dinov3 : RopeKind::eva;
  config.rope_theta = arguments.value_or("rope_temperature", 10000.0);
  if (!halves && arguments.gives("ref_feat_shape"))
    config.rope_grid = read_patch_size(arguments["ref_feat_shape"]);
}

/// Returns the names of the arguments that it knows.
inline std::vector<std::string> read_eva_arguments(const JsonValue& arguments,
                                                   ModelDescription& model) {
  ViTConfig& config = model.config;
  read_timm_rope(arguments, config);
  if (config.gated_mlp) config.activation = Activation::silu;
  if (const int step = arguments.value_or("swiglu_align_to", 0); step > 0 && config.gated_mlp) {
    const double width = config.embed_dim * config.mlp_ratio;  // checked with the whole config
    if (width >= 1 && width <= ViTConfig::kLargestSize)
      config.mlp_dim = static_cast<int>(round_up(config.hidden_dim(), std::min(step, 1 << 30)));
  }
  if (arguments.value_or<std::string>("attn_type", "eva") != "rope") {
    arguments.expect_if_given("attn_type", "eva");
    model.absent_biases.emplace_back("attn.k");
  }
  return {"use_rot_pos_emb",    "rope_type",       "rope_rotate_half",  "rope_temperature",
          "ref_feat_shape",     "swiglu_align_to", "attn_type",         "use_fc_norm",
          "qkv_fused",          "head_init_scale", "rope_shift_coords", "rope_jitter_coords",
          "rope_rescale_coords"};
}

/// Reads all but the pooling, and refuses what it does not know.
inline void read_timm_arguments(const JsonValue& arguments, const TimmArchitecture& timm,
                                ModelDescription& model) {
  ViTConfig& config = model.config;
  // Read elsewhere; or seen in the tensors' shapes; or of no effect on a finished model.
  std::vector<std::string> known{
      "global_pool", "fc_norm",         "pool_include_prefix", "img_size",    "patch_size",
      "init_values", "qkv_bias",        "pos_embed",           "num_classes", "no_embed_class",
      "drop_rate",   "patch_drop_rate", "weight_init",         "fix_init",    "dynamic_img_size",
      kInt8Argument, kOwnArgument};
  if (arguments.gives("img_size")) config.set_input_size(read_size(arguments["img_size"]));
  if (arguments.gives("patch_size")) config.patch_size = read_patch_size(arguments["patch_size"]);
  config.layer_scale = arguments.value_or("init_values", 0.0);
  config.layer_norm_eps = timm.layer_norm_eps;
  config.position_table = arguments.value_or<std::string>("pos_embed", "learn") == "learn";
  if (!arguments.value_or("qkv_bias", true)) model.drop_qkv_bias();
  arguments.read(kInt8Argument, model.int8_weights);
  for_each_timm_argument(config, timm.is_eva(), [&](const char* name, auto& field) {
    known.emplace_back(name);
    field = arguments.value_or(name, field);
  });
  if (timm.packed_swiglu) {
    config.gated_mlp = true;
    config.mlp_ratio /= 2;
  }
  if (timm.is_eva())
    std::ranges::copy(read_eva_arguments(arguments, model), std::back_inserter(known));

  static const Json supported = {
      {"final_norm", true}, {"proj_bias", true}, {"qk_norm", false}, {"dynamic_img_pad", false}};
  for (const auto& [name, value] : supported.items()) {
    known.push_back(name);
    arguments.expect_if_given(name, value);
  }
  arguments.expect_only(known);
}

/// A ratio from which timm's `int(embed_dim * mlp_ratio)` gets this width.
inline double exact_mlp_ratio(Index embed_dim, Index width) {
  const auto inputs = static_cast<double>(embed_dim);
  const auto outputs = static_cast<double>(width);
  return inputs * (outputs / inputs) >= outputs ? outputs / inputs : (outputs + 0.5) / inputs;
}

/// The architecture whose class comes nearest. Arguments override all else of it, and none need
/// be null, which transformers' wrapper would drop.
inline const char* timm_name_for(const ViTConfig& config) {
  const bool larger_eps = static_cast<float>(config.layer_norm_eps) == 1e-5F;
  if (config.rope != RopeKind::none)
    return larger_eps && config.layer_scale > 0 ? "vit_base_patch16_dinov3"
                                                : "eva_giant_patch14_224";
  if (config.gated_mlp) return "vit_giant_patch14_dinov2";
  if (config.pooling == Pooling::distilled) return "deit_base_distilled_patch16_224";
  return larger_eps ? "vit_base_patch16_clip_224" : "vit_base_patch16_224";
}

inline Json write_timm_arguments(ViTConfig config, const TimmArchitecture& timm) {
  const bool eva = timm.is_eva();
  if (config.mlp_dim != 0 || timm.packed_swiglu) {
    config.mlp_ratio =
        exact_mlp_ratio(config.embed_dim, (timm.packed_swiglu ? 2 : 1) * config.hidden_dim());
  }
  if (timm.model_class == TimmArchitecture::Class::distilled) config.registers = 0;
  Json arguments = {{"patch_size", config.patch_size}};
  arguments["img_size"] = config.image_width == 0 ? Json(config.image_size)
                                                  : Json{config.image_size, config.image_width};
  for_each_timm_argument(config, eva,
                         [&](const char* name, auto value) { arguments[name] = value; });
  if (config.layer_scale > 0 || timm.arguments.contains("init_values"))
    arguments["init_values"] = config.layer_scale;

  const bool averages = config.pooling == Pooling::mean || config.pooling == Pooling::mean_of_norms;
  arguments["global_pool"] = averages                               ? "avg"
                             : config.pooling == Pooling::attention ? "map"
                                                                    : "token";
  if (config.pooling == Pooling::class_and_mean)
    arguments["global_pool"] = config.pooling;  // so that timm refuses it, and does not guess
  arguments[eva ? "use_fc_norm" : "fc_norm"] = config.pooling == Pooling::mean;
  if (!eva) {
    arguments["pool_include_prefix"] =
        config.pooling == Pooling::attention && config.prefix_tokens() > 0;
    arguments["pos_embed"] = config.position_table ? "learn" : "none";
    // Older versions of timm lack some of these, so they are left out where they change nothing.
    static const Json usual = {{"class_token", true},      {"scale_mlp_norm", false},
                               {"scale_attn_norm", false}, {"act_layer", "gelu"},
                               {"pos_embed", "learn"},     {"pool_include_prefix", false}};
    for (const auto& [name, value] : usual.items()) {
      if (arguments[name] == value && !timm.arguments.contains(name)) arguments.erase(name);
    }
    return arguments;
  }
  const bool halves = config.rope == RopeKind::dinov3;
  arguments.update({{"attn_type", "rope"},  // which has a key bias, as training gives every model
                    {"qkv_bias", true},
                    {"qkv_fused", true},
                    {"dynamic_img_size", false},
                    {"rope_type", halves ? "dinov3" : "cat"},
                    {"rope_rotate_half", halves},
                    {"rope_temperature", config.rope_theta}});
  arguments["use_rot_pos_emb"] = true;
  if (config.rope_grid != 0) arguments["ref_feat_shape"] = config.rope_grid;
  return arguments;
}

}  // namespace vit::detail
