/// What a transformers folder says about its tokenizer.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "vit/models/model_files.hpp"

namespace vit::tokenizers {

enum class Kind { clip, siglip, gemma };

/// A string that is one token wherever it stands in the text.
struct AddedToken {
  std::string content;
  std::optional<int> id{};  // if the files give none, the vocabulary has it
  bool normalized = false;  // is looked for after normalisation, not before
};

struct TokenizerFiles {
  std::string source;  // what errors call the vocabulary
  Kind kind = Kind::clip;
  bool lowercase = true;
  bool add_bos = true;
  bool add_eos = true;
  std::string bos, eos, unk, pad;
  std::vector<AddedToken> added_tokens;  // with those four

  // CLIP's
  std::unordered_map<std::string, int> vocabulary;
  std::vector<std::pair<std::string, std::string>> merges;  // by rank

  // the others'
  std::string sentencepiece_model;
};

TokenizerFiles read_tokenizer_files(const ModelFiles& files);

}  // namespace vit::tokenizers
