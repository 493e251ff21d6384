/// Unicode's classes, case and normalisation, from utf8proc.
#pragma once

#include <string>
#include <string_view>

namespace vit::unicode {

/// Throws unless `bytes` are UTF-8. Errors call them `what`.
void require_utf8(std::string_view bytes, std::string_view what);

/// The longest start of `utf8` that has whole characters and at most `most_bytes`.
std::string_view truncate(std::string_view utf8, std::size_t most_bytes);

std::u32string decode(std::string_view utf8);
std::string encode(std::u32string_view characters);

std::string nfc(std::string_view utf8);

/// A regular expression's \p{L}, \p{N} and \s, and the rest.
enum class Class { letter, number, space, other };
Class class_of(char32_t character);

/// Python writes a Σ that ends a word as ς. The tokenizers library writes every one as σ.
enum class FinalSigma { no, yes };
std::u32string lowercase(std::u32string_view characters, FinalSigma final_sigma);

/// With one ' ' for each run of white space.
std::u32string collapse_spaces(std::u32string_view characters);

}  // namespace vit::unicode
