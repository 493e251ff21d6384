/// What the name of a timm architecture implies, which its config does not repeat.
#pragma once

#include <algorithm>
#include <charconv>
#include <sstream>
#include <string>

#include "vit/io/json.hpp"
#include "vit/models/model_info.hpp"

namespace vit::detail {

/// The number after `prefix`, if that is all of `word`.
inline std::optional<int> number_after(std::string_view prefix, std::string_view word) {
  if (!word.starts_with(prefix)) return std::nullopt;
  int number = 0;
  const char* end = word.data() + word.size();
  const auto parsed = std::from_chars(word.data() + prefix.size(), end, number);
  return parsed.ec == std::errc{} && parsed.ptr == end ? std::optional(number) : std::nullopt;
}

/// Reads a name such as "vit_small_patch14_reg4_dinov2" word by word. A word that it does not know
/// stands for another architecture, and is refused.
inline ModelDescription timm_architecture(const JsonValue& name) {
  struct Size {
    std::string_view word;
    int embed_dim, depth, num_heads, mlp_dim;
  };
  static constexpr Size kSizes[] = {
      {"tiny", 192, 12, 3, 0},         {"xsmall", 256, 10, 4, 0},   {"small", 384, 12, 6, 0},
      {"medium", 512, 12, 8, 0},       {"betwixt", 640, 12, 10, 0}, {"base", 768, 12, 12, 0},
      {"large", 1024, 24, 16, 0},      {"huge", 1280, 32, 16, 0},   {"giant", 1408, 40, 16, 6144},
      {"gigantic", 1664, 48, 16, 8192}};
  const auto given = name.as<std::string>();
  std::istringstream words(given.substr(0, given.find('.')));
  std::string family;
  std::string word;
  const auto expect_known = [&](bool known, const std::string& part) {
    name.expect(known, text("a plain ViT or DeiT; vit does not support ", to_text(part)));
  };
  std::getline(words, family, '_');
  expect_known(family == "vit" || family == "deit" || family == "deit3" || family == "flexivit",
               family);
  std::getline(words, word, '_');
  const Size* size = std::find_if(std::begin(kSizes), std::end(kSizes),
                                  [&](const Size& known) { return known.word == word; });
  expect_known(size != std::end(kSizes), word);

  ModelDescription model;
  ViTConfig& config = model.config;
  config.embed_dim = size->embed_dim;
  config.depth = size->depth;
  config.num_heads = size->num_heads;
  config.mlp_dim = size->mlp_dim;
  if (family == "deit3") config.layer_scale = 1e-6;
  while (std::getline(words, word, '_')) {
    if (const auto patch = number_after("patch", word)) {
      config.patch_size = *patch;
    } else if (const auto registers = number_after("reg", word)) {
      config.registers = *registers;
    } else if (word == "dinov2" && size->word != "giant") {  // whose MLP is a SwiGLU
      config.layer_scale = 1e-5;
    } else if (word == "clip") {
      config.pre_norm = true;
      config.layer_norm_eps = 1e-5;
    } else if (word == "miil") {
      model.qkv_bias = false;
    } else {
      expect_known(number_after("", word).has_value(), word);  // the input size
    }
  }
  return model;
}

}  // namespace vit::detail
