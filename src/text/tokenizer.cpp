// What the tokenizers share: added tokens, truncation, and the tokens around a text.

#include "vit/text/tokenizer.hpp"

#include <map>

#include "subword_model.hpp"
#include "unicode.hpp"

namespace vit {
namespace {

using tokenizers::Kind;

/// In descending order, so that a token comes before those that are a prefix of it.
using AddedTokens = std::map<std::string, int, std::greater<>>;

/// Appends the id of each of `tokens` in `text`, leftmost and longest first, and calls `between`
/// with the text around them.
void split_at(const AddedTokens& tokens, std::string_view text, std::vector<int>& ids,
              FunctionRef<void(std::string_view)> between) {
  std::size_t start = 0;
  for (std::size_t at = 0; at < text.size();) {
    const std::string_view rest = text.substr(at);
    auto token = tokens.lower_bound(rest);
    const auto is_candidate = [&] { return token != tokens.end() && token->first[0] == rest[0]; };
    while (is_candidate() && !rest.starts_with(token->first)) ++token;
    if (!is_candidate()) {
      ++at;
      continue;
    }
    if (at > start) between(text.substr(start, at - start));
    ids.push_back(token->second);
    start = at += token->first.size();
  }
  if (start < text.size()) between(text.substr(start));
}

std::unique_ptr<tokenizers::SubwordModel> model_of(const tokenizers::TokenizerFiles& files) {
  if (files.kind == Kind::clip) return clip_model(files);
  return files.kind == Kind::siglip ? siglip_model(files) : gemma_model(files);
}

}  // namespace

struct Tokenizer::Pipeline {
  explicit Pipeline(const tokenizers::TokenizerFiles& files)
      : model(model_of(files)), repeats_eos(files.kind != Kind::siglip) {
    std::map<std::string, int> ids;
    for (const auto& [content, given_id, normalized] : files.added_tokens) {
      if (ids.contains(content)) continue;
      const int id = ids[content] = given_id ? *given_id : model->id_of(content);
      if (normalized && files.kind != Kind::siglip) {
        normalized_tokens.emplace(model->normalize(content), id);
      } else {
        raw_tokens.emplace(content, id);
      }
    }
    if (files.add_bos) bos = ids.at(files.bos);
    if (files.add_eos) eos = ids.at(files.eos);
    pad = ids.at(files.pad);
  }

  std::vector<int> tokenize(std::string_view text) const {
    std::vector<int> ids;
    split_at(raw_tokens, model->prepare(text), ids, [&](std::string_view raw) {
      split_at(normalized_tokens, model->normalize(raw), ids,
               [&](std::string_view plain) { model->append_ids(plain, ids); });
    });
    return ids;
  }

  std::unique_ptr<const tokenizers::SubwordModel> model;
  AddedTokens raw_tokens, normalized_tokens;
  std::optional<int> bos, eos;
  int pad = 0;
  bool repeats_eos;  // after a text that ends with it
};

Tokenizer::Tokenizer(const ModelFiles& files)
    : pipeline_(std::make_shared<Pipeline>(tokenizers::read_tokenizer_files(files))) {}

std::vector<int> Tokenizer::encode(std::string_view text, Index max_tokens) const {
  const std::optional<int> bos = pipeline_->bos, eos = pipeline_->eos;
  const Index specials = (bos ? 1 : 0) + (eos ? 1 : 0);
  require(max_tokens > specials, "Tokenizer: max_tokens must be at least ", specials + 1, ", not ",
          max_tokens);
  const Index room = max_tokens - specials;
  unicode::require_utf8(text, "Tokenizer: the text");

  const std::string_view start = unicode::truncate(text, kMostTextBytes);
  std::vector<int> ids = pipeline_->tokenize(start);
  constexpr Index kNearTheCut = 32;  // tokens that the rest of the text might have changed
  require(start.size() == text.size() || std::ssize(ids) - kNearTheCut >= room,
          "Tokenizer: the text has ", text.size(), " bytes, and the first ", kMostTextBytes,
          ", which is the limit, do not fill ", max_tokens, " tokens");

  if (std::ssize(ids) > room) ids.resize(room);
  if (eos && (pipeline_->repeats_eos || ids.empty() || ids.back() != *eos)) ids.push_back(*eos);
  if (bos) ids.insert(ids.begin(), *bos);
  return ids;
}

int Tokenizer::pad_id() const { return pipeline_->pad; }

}  // namespace vit
