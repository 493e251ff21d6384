/// What CLIP and SigLIP have in common: an image tower and a text tower in one folder.
#pragma once

#include "vit/models/families/transformers.hpp"

namespace vit::detail {

struct TextDescription {
  ModelDescription layers;
  int vocabulary = 0;
  int max_tokens = 0;
  /// A causal tower is pooled at this token, and any other at its last position.
  std::optional<int> end_token{};
  /// Whether a label's score is a sigmoid, with a bias, and not a softmax over the labels.
  bool scores_by_sigmoid = false;

  static constexpr int kLargestId = -1;  ///< as an `end_token`: the largest one in the text
};

/// The settings under `key`, or the document itself if it is of one tower.
inline JsonValue tower_settings(const JsonValue& document, const std::string& key) {
  static const Json defaults = Json::object();
  if (document["model_type"].as<std::string>().ends_with("_model")) return document;
  if (document.gives(key + "_dict")) return document[key + "_dict"];  // older, and it prevails
  return document.gives(key) ? document[key] : JsonValue(defaults, "");
}

inline TextDescription read_text_tower(const JsonValue& settings, const ViTConfig& defaults,
                                       int vocabulary, int max_tokens) {
  return {read_transformers_config(settings, defaults), settings.value_or("vocab_size", vocabulary),
          settings.value_or("max_position_embeddings", max_tokens)};
}

inline bool is_of_text_tower(const std::string& name) {
  return name.starts_with("text_") || name.starts_with("logit_");
}

inline std::string name_in_tower(std::string name, std::string_view tower) {
  name = renamed(std::move(name), {{"embeddings.patch_embedding.", "patch_embed.proj."},
                                   {"embeddings.position_embedding.weight", "pos_embed"},
                                   {"layer_norm1.", "norm1."},
                                   {"layer_norm2.", "norm2."},
                                   {"self_attn.out_proj.", "attn.proj."},
                                   {"self_attn.", "attention."},
                                   {"post_layernorm.", "norm."}});
  return name_from_transformers(std::move(name), tower);
}

/// As `Family::tensor_name`, for the text tower.
inline std::string text_tensor_name(std::string name) {
  if (!is_of_text_tower(name)) return "";
  name = renamed(std::move(name), {{"embeddings.token_embedding.weight", "token_embed"},
                                   {"final_layer_norm.", "norm."},
                                   {"text_projection.", "projection."},
                                   {"text_model.head.", "projection."}});
  return name_in_tower(std::move(name), "text_model.");
}

}  // namespace vit::detail
