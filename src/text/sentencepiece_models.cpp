// The tokenizers of SigLIP and SigLIP 2, on the SentencePiece library.

#include <algorithm>
#include <cstdint>  // which the next header needs

#include <sentencepiece_processor.h>

#include "subword_model.hpp"
#include "unicode.hpp"

namespace vit::tokenizers {
namespace {

constexpr char32_t kSpaceMark = U'▁';  // a space, in SentencePiece's vocabularies

class SentencePieceModel : public SubwordModel {
 public:
  explicit SentencePieceModel(const TokenizerFiles& files) : source_(files.source) {
    const auto status = processor_.LoadFromSerializedProto(files.sentencepiece_model);
    require(status.ok(), source_, " is damaged, or is not a SentencePiece model");
  }

  int id_of(const std::string& token) const override {
    const int id = processor_.PieceToId(token);
    require(processor_.IdToPiece(id) == token, source_, ": the vocabulary lacks the token \"",
            unicode::truncate(token, 80), '"');
    return id;
  }

 protected:
  std::vector<int> pieces(std::string_view text) const {
    std::vector<int> ids;
    const auto status = processor_.Encode(text, &ids);
    if (!status.ok()) fail(source_, " cannot encode the text: ", status.ToString());
    return ids;
  }

 private:
  std::string source_;
  sentencepiece::SentencePieceProcessor processor_;
};

class SiglipModel final : public SentencePieceModel {
 public:
  explicit SiglipModel(const TokenizerFiles& files)
      : SentencePieceModel(files),
        lowercase_(files.lowercase),
        unk_(files.unk),
        unk_pieces_(pieces(unk_).size()) {}

  std::string prepare(std::string_view text) const override {
    std::u32string characters = unicode::decode(text);
    std::replace(characters.begin(), characters.end(), kSpaceMark, U' ');
    return unicode::encode(kSpaceMark + characters);
  }

  /// SentencePiece puts a space before its input. transformers avoids that by encoding the
  /// spelling of the unknown token first, and dropping its pieces.
  void append_ids(std::string_view text, std::vector<int>& ids) const override {
    const std::vector<int> all = pieces(unk_ + canonical(text));
    ids.insert(ids.end(), all.begin() + (all.size() >= unk_pieces_ ? unk_pieces_ : 0), all.end());
  }

 private:
  /// In lower case, without ASCII's punctuation, and with single spaces between the words.
  std::string canonical(std::string_view text) const {
    std::u32string characters = unicode::decode(text);
    if (lowercase_) characters = unicode::lowercase(characters, unicode::FinalSigma::yes);
    std::erase_if(characters, [](char32_t c) {
      return c > U' ' && c < 0x7f && unicode::class_of(c) == unicode::Class::other;
    });
    const auto is_space_to_python = [](char32_t c) { return c >= 0x1c && c <= 0x1f; };
    std::replace_if(characters.begin(), characters.end(), is_space_to_python, U' ');
    characters = unicode::collapse_spaces(characters);
    if (characters.ends_with(U' ')) characters.pop_back();
    if (characters.starts_with(U' ')) characters.erase(0, 1);
    return unicode::encode(characters);
  }

  bool lowercase_;
  std::string unk_;
  std::size_t unk_pieces_;
};

class GemmaModel final : public SentencePieceModel {
 public:
  explicit GemmaModel(const TokenizerFiles& files)
      : SentencePieceModel(files), lowercase_(files.lowercase) {}

  std::string normalize(std::string_view text) const override {
    std::u32string characters = unicode::decode(text);
    if (lowercase_) characters = unicode::lowercase(characters, unicode::FinalSigma::no);
    std::replace(characters.begin(), characters.end(), U' ', kSpaceMark);
    return unicode::encode(characters);
  }

  void append_ids(std::string_view text, std::vector<int>& ids) const override {
    const std::vector<int> all = pieces(text);
    ids.insert(ids.end(), all.begin(), all.end());
  }

 private:
  bool lowercase_;
};

}  // namespace

std::unique_ptr<SubwordModel> siglip_model(const TokenizerFiles& files) {
  return std::make_unique<SiglipModel>(files);
}

std::unique_ptr<SubwordModel> gemma_model(const TokenizerFiles& files) {
  return std::make_unique<GemmaModel>(files);
}

}  // namespace vit::tokenizers
