/// What the name of one of timm's architectures stands for.
#pragma once

#include <algorithm>
#include <charconv>
#include <set>
#include <sstream>

#include "vit/io/json.hpp"

namespace vit::detail {

struct TimmArchitecture {
  enum class Class : std::uint8_t { vit, distilled, eva };

  Class model_class = Class::vit;
  Json arguments = Json::object();  ///< of that class's constructor; `model_args` overrides them
  // What no `model_args` can say.
  double layer_norm_eps = 1e-6;
  bool packed_swiglu = false;  ///< `mlp_ratio` then counts both halves of the first layer

  bool is_eva() const { return model_class == Class::eva; }
};

/// The number after `prefix`, if that is all of `word`.
inline std::optional<int> number_after(std::string_view prefix, std::string_view word) {
  if (!word.starts_with(prefix)) return std::nullopt;
  int number = 0;
  const char* end = word.data() + word.size();
  const auto parsed = std::from_chars(word.data() + prefix.size(), end, number);
  return parsed.ec == std::errc{} && parsed.ptr == end ? std::optional(number) : std::nullopt;
}

/// The words of a name such as "vit_small_patch14_reg4_dinov2". Each that is understood is taken.
class TimmName {
 public:
  explicit TimmName(const std::string& name) {
    std::istringstream words(name.substr(0, name.find('.')));
    std::getline(words, family, '_');
    std::getline(words, size, '_');
    for (std::string word; std::getline(words, word, '_');) left.push_back(word);
  }

  bool take(const std::string& word) { return std::erase(left, word) > 0; }

  std::optional<int> take_number(std::string_view prefix) {
    const auto word = std::ranges::find_if(
        left, [&](const std::string& given) { return number_after(prefix, given).has_value(); });
    if (word == left.end()) return std::nullopt;
    const std::optional<int> number = number_after(prefix, *word);
    left.erase(word);
    return number;
  }

  std::string family;
  std::string size;
  std::vector<std::string> left;
};

inline void read_eva02(TimmName& name, TimmArchitecture& timm) {
  timm.model_class = TimmArchitecture::Class::eva;
  const bool is_clip = name.take("clip");
  timm.arguments.update({{"mlp_ratio", 4 * 2.0 / 3},
                         {"swiglu_mlp", true},
                         {"scale_mlp", name.size == "base" || name.size == "large"},
                         {"scale_attn_inner", is_clip},
                         {"use_rot_pos_emb", true},
                         {"ref_feat_shape", {16, 16}},
                         {"global_pool", is_clip ? "token" : "avg"}});
}

inline void read_dinov3(TimmName& name, TimmArchitecture& timm) {
  timm.model_class = TimmArchitecture::Class::eva;
  timm.layer_norm_eps = 1e-5;
  timm.arguments.update({{"dynamic_img_size", true},
                         {"qkv_bias", name.take("qkvb")},
                         {"init_values", 1e-5},
                         {"num_reg_tokens", 4},
                         {"use_abs_pos_emb", false},
                         {"use_rot_pos_emb", true},
                         {"rope_type", "dinov3"},
                         {"rope_temperature", 100},
                         {"rope_rotate_half", true},
                         {"global_pool", "avg"},
                         {"use_fc_norm", false}});
  if (name.size == "huge") timm.arguments["num_heads"] = 20;
  if (name.take("plus") || name.size == "7b")
    timm.arguments.update({{"swiglu_mlp", true}, {"swiglu_align_to", name.size == "7b" ? 64 : 8}});
}

inline void read_siglip(TimmName& name, int input_size, TimmArchitecture& timm) {
  timm.arguments.update({{"class_token", false},
                         {"global_pool", name.take("gap") ? "avg" : "map"},
                         {"fc_norm", false}});
  // timm has the erf GELU in the shapes that came before SigLIP 2.
  const int patch = timm.arguments.value("patch_size", 16);
  if (patch == 32 || name.size == "giantopt" || (name.size == "so400m" && patch == 16) ||
      (name.size == "large" && input_size == 512))
    timm.arguments["act_layer"] = "gelu_tanh";
}

inline void read_dinov2(const TimmName& name, TimmArchitecture& timm) {
  timm.arguments["init_values"] = 1e-5;
  if (name.size != "giant") return;
  timm.packed_swiglu = true;
  timm.arguments.update(
      {{"embed_dim", 1536}, {"num_heads", 24}, {"mlp_ratio", 2.66667 * 2}, {"act_layer", "silu"}});
}

/// A word that it does not know stands for another architecture, and is refused.
inline TimmArchitecture timm_architecture(const JsonValue& given) {
  struct Size {
    std::string_view word;
    int embed_dim, depth, num_heads;
    double mlp_ratio = 4;
  };
  static constexpr Size kSizes[] = {
      {"tiny", 192, 12, 3},       {"xsmall", 256, 10, 4},
      {"small", 384, 12, 6},      {"medium", 512, 12, 8},
      {"betwixt", 640, 12, 10},   {"base", 768, 12, 12},
      {"large", 1024, 24, 16},    {"so400m", 1152, 27, 16, 3.7362},
      {"huge", 1280, 32, 16},     {"giant", 1408, 40, 16, 48.0 / 11},
      {"giantopt", 1536, 40, 16}, {"gigantic", 1664, 48, 16, 64.0 / 13},
      {"7b", 4096, 40, 32, 2}};
  const auto expect_known = [&](bool known, const std::string& word) {
    given.expect(known, text("a ViT, DeiT or EVA-02; vit does not support ", to_text(word)));
  };
  TimmName name(given.as<std::string>());
  const bool is_eva01 = name.family == "eva" && name.size == "giant";
  expect_known(
      is_eva01 ||
          std::set<std::string>{"vit", "deit", "deit3", "flexivit", "eva02"}.contains(name.family),
      name.family);
  const Size* size = std::ranges::find(kSizes, name.size, &Size::word);
  expect_known(size != std::end(kSizes), name.size);

  TimmArchitecture timm;
  timm.arguments = {{"embed_dim", size->embed_dim},
                    {"depth", size->depth},
                    {"num_heads", size->num_heads},
                    {"mlp_ratio", size->mlp_ratio}};
  if (const auto patch = name.take_number("patch")) timm.arguments["patch_size"] = *patch;
  if (const auto registers = name.take_number("reg")) timm.arguments["reg_tokens"] = *registers;
  const int input_size = name.take_number("").value_or(0);
  if (name.family == "deit3") timm.arguments["init_values"] = 1e-6;
  if (is_eva01) {
    timm.model_class = TimmArchitecture::Class::eva;
    timm.arguments["global_pool"] = "avg";
  } else if (name.family == "eva02") {
    read_eva02(name, timm);
  } else if (name.take("dinov3")) {
    read_dinov3(name, timm);
  } else if (name.take("dinov2")) {
    read_dinov2(name, timm);
  } else if (name.take("siglip")) {
    read_siglip(name, input_size, timm);
  } else if (name.take("clip")) {
    timm.layer_norm_eps = 1e-5;
    timm.arguments["pre_norm"] = true;
    if (name.take("plus")) timm.arguments.update({{"embed_dim", 896}, {"num_heads", 14}});
    if (name.take("quickgelu")) timm.arguments["act_layer"] = "quick_gelu";
  } else if (name.take("distilled")) {
    timm.model_class = TimmArchitecture::Class::distilled;
  } else if (name.take("miil")) {
    timm.arguments["qkv_bias"] = false;
  }
  for (const std::string& word : name.left) expect_known(false, word);
  return timm;
}

}  // namespace vit::detail
