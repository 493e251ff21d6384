#pragma once

#include <memory>

#include "tokenizer_files.hpp"

namespace vit::tokenizers {

/// What differs between the tokenizers. The calls are in the order of their use.
class SubwordModel {
 public:
  virtual ~SubwordModel() = default;

  /// For the whole text, before it is split at the added tokens.
  virtual std::string prepare(std::string_view text) const { return std::string(text); }

  /// For the text between the added tokens that are not `normalized`.
  virtual std::string normalize(std::string_view text) const { return std::string(text); }

  /// For the text between all added tokens.
  virtual void append_ids(std::string_view text, std::vector<int>& ids) const = 0;

  /// Throws if the vocabulary lacks the token.
  virtual int id_of(const std::string& token) const = 0;
};

std::unique_ptr<SubwordModel> clip_model(const TokenizerFiles& files);
std::unique_ptr<SubwordModel> siglip_model(const TokenizerFiles& files);
std::unique_ptr<SubwordModel> gemma_model(const TokenizerFiles& files);

}  // namespace vit::tokenizers
