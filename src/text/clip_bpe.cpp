// CLIP's byte-level byte-pair encoding (BPE).

#include <array>
#include <queue>

#include "subword_model.hpp"
#include "unicode.hpp"

namespace vit::tokenizers {
namespace {

using unicode::Class;

/// How the vocabulary spells each byte: a visible one as itself, the rest from U+0100 on.
std::array<std::string, 256> byte_spellings() {
  std::array<std::string, 256> spellings;
  char32_t substitute = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    spellings[byte] = unicode::encode(std::u32string(1, visible ? byte : substitute++));
  }
  return spellings;
}

/// Of the word that starts `text`: a contraction, one digit, or a run of characters of one class.
std::size_t word_length(std::u32string_view text) {
  for (const std::u32string_view ending : {U"'s", U"'t", U"'re", U"'ve", U"'m", U"'ll", U"'d"}) {
    if (text.starts_with(ending)) return ending.size();
  }
  const Class first = unicode::class_of(text[0]);
  std::size_t length = 1;
  if (first == Class::number) return length;
  while (length < text.size() && unicode::class_of(text[length]) == first) ++length;
  return length;
}

/// A special token that only lower-casing has made ends a word, and is itself three words.
std::size_t marker_length(std::u32string_view text) {
  for (const std::u32string_view marker : {U"<|startoftext|>", U"<|endoftext|>"}) {
    if (text.starts_with(marker)) return marker.size();
  }
  return 0;
}

class ClipModel final : public SubwordModel {
 public:
  explicit ClipModel(const TokenizerFiles& files)
      : source_(files.source), vocabulary_(files.vocabulary) {
    const int unk = id_of(files.unk);
    const auto id_or_unk = [&](const std::string& token) {
      return vocabulary_.contains(token) ? id_of(token) : unk;
    };
    const auto spellings = byte_spellings();
    for (std::size_t byte = 0; byte < spellings.size(); ++byte) {
      inner_byte_ids_[byte] = id_or_unk(spellings[byte]);
      last_byte_ids_[byte] = id_or_unk(spellings[byte] + "</w>");
    }
    merges_.reserve(files.merges.size());
    int rank = 0;
    for (const auto& [left, right] : files.merges) {
      const std::uint64_t pair = pair_key(id_of(left), id_of(right));
      merges_[pair] = {.rank = rank++, .id = id_of(left + right)};
    }
  }

  std::string normalize(std::string_view text) const override {
    const std::u32string spaced = unicode::collapse_spaces(unicode::decode(unicode::nfc(text)));
    return unicode::encode(unicode::lowercase(spaced, unicode::FinalSigma::no));
  }

  void append_ids(std::string_view text, std::vector<int>& ids) const override {
    append_words(unicode::decode(text), ids);
  }

  int id_of(const std::string& token) const override {
    const auto found = vocabulary_.find(token);
    require(found != vocabulary_.end(), source_, ": the vocabulary lacks the token \"",
            unicode::truncate(token, 80), '"');
    return found->second;
  }

 private:
  struct Merge {
    int rank, id;
  };

  static std::uint64_t pair_key(std::uint64_t left, std::uint64_t right) {
    return left << 32 | right;
  }

  void append_words(std::u32string_view text, std::vector<int>& ids) const {
    while (!text.empty()) {
      const std::size_t marker = marker_length(text);
      std::u32string_view part = text.substr(0, marker > 0 ? marker : word_length(text));
      text.remove_prefix(part.size());
      while (!part.empty() && part != U" ") {
        const std::size_t length = word_length(part);
        append_word(unicode::encode(part.substr(0, length)), ids);
        part.remove_prefix(length);
      }
    }
  }

  /// Starts with a symbol a byte, and merges the pair of lowest rank, leftmost first, while any.
  void append_word(std::string_view word, std::vector<int>& ids) const {
    constexpr int kMerged = -1;
    struct Symbol {
      int id, previous, next;
    };
    const int end = static_cast<int>(word.size());
    std::vector<Symbol> symbols;
    for (int at = 0; at < end; ++at) {
      const auto& byte_ids = at + 1 == end ? last_byte_ids_ : inner_byte_ids_;
      symbols.push_back({byte_ids[static_cast<unsigned char>(word[at])], at - 1, at + 1});
    }

    const auto merge_at = [&](int at) -> const Merge* {
      if (at < 0 || symbols[at].id == kMerged || symbols[at].next == end) return nullptr;
      const auto found = merges_.find(pair_key(symbols[at].id, symbols[symbols[at].next].id));
      return found == merges_.end() ? nullptr : &found->second;
    };
    using Candidate = std::pair<int, int>;  // rank, position
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const auto offer = [&](int at) {
      if (const Merge* merge = merge_at(at)) candidates.emplace(merge->rank, at);
    };
    for (int at = 0; at < end; ++at) offer(at);

    while (!candidates.empty()) {
      const auto [rank, at] = candidates.top();
      candidates.pop();
      const Merge* merge = merge_at(at);
      if (merge == nullptr || merge->rank != rank) continue;  // a neighbour has changed since
      Symbol& left = symbols[at];
      symbols[left.next].id = kMerged;
      left.id = merge->id;
      left.next = symbols[left.next].next;
      if (left.next != end) symbols[left.next].previous = at;
      offer(left.previous);
      offer(at);
    }
    for (int at = 0; at != end; at = symbols[at].next) ids.push_back(symbols[at].id);
  }

  std::string source_;
  std::unordered_map<std::string, int> vocabulary_;
  std::array<int, 256> inner_byte_ids_{}, last_byte_ids_{};
  std::unordered_map<std::uint64_t, Merge> merges_;
};

}  // namespace

std::unique_ptr<SubwordModel> clip_model(const TokenizerFiles& files) {
  return std::make_unique<ClipModel>(files);
}

}  // namespace vit::tokenizers
