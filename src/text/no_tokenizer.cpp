// Takes the place of the tokenizers where SentencePiece or utf8proc is missing.

#include "vit/text/tokenizer.hpp"

namespace vit {
namespace {

[[noreturn]] void refuse() {
  fail("text needs a build with SentencePiece and utf8proc: install them (on Debian, ",
       "libsentencepiece-dev and libutf8proc-dev) and build vit again");
}

}  // namespace

Tokenizer::Tokenizer(const ModelFiles& /*files*/) { refuse(); }

std::vector<int> Tokenizer::encode(std::string_view /*text*/, Index /*max_tokens*/) const {
  refuse();
}

int Tokenizer::pad_id() const { refuse(); }

void fetch_tokenizer_files(FunctionRef<std::optional<Path>(const std::string&)> /*fetch*/) {
  refuse();
}

}  // namespace vit
