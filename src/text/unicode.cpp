#include "unicode.hpp"

#include <algorithm>
#include <cstdlib>
#include <memory>

#include <utf8proc.h>

#include "vit/core/error.hpp"

namespace vit::unicode {
namespace {

const utf8proc_uint8_t* bytes_of(std::string_view utf8) {
  return reinterpret_cast<const utf8proc_uint8_t*>(utf8.data());
}

template <class Visit>
void for_each_character(std::string_view utf8, std::string_view what, const Visit& visit) {
  for (std::size_t at = 0; at < utf8.size();) {
    utf8proc_int32_t character = 0;
    const auto length = utf8proc_iterate(bytes_of(utf8) + at, utf8.size() - at, &character);
    require(length > 0, what, " is not valid UTF-8 at byte ", at);
    visit(static_cast<char32_t>(character));
    at += length;
  }
}

bool has_category(char32_t character, std::initializer_list<std::string_view> categories) {
  return std::find(categories.begin(), categories.end(), utf8proc_category_string(character)) !=
         categories.end();
}

// utf8proc lacks the next two properties, so they are derived as in section 3.13 of the standard.

bool is_cased(char32_t character) {
  const auto code = static_cast<utf8proc_int32_t>(character);
  const bool is_enclosed_capital =
      character >= U'🄰' && character <= U'🆉' && (character - U'🄰') % 32 < 26;  // three alphabets
  return has_category(character, {"Lu", "Ll", "Lt"}) || utf8proc_tolower(code) != code ||
         utf8proc_toupper(code) != code || character == U'ª' || character == U'º' ||
         is_enclosed_capital;
}

bool is_case_ignorable(char32_t character) {
  constexpr std::u32string_view kWithinWords =
      U"'.:\u00b7\u0387\u055f\u05f4\u2018\u2019\u2024\u2027\ufe13\ufe52\ufe55\uff07\uff0e\uff1a";
  return has_category(character, {"Mn", "Me", "Cf", "Lm", "Sk"}) ||
         kWithinWords.find(character) != std::u32string_view::npos;
}

template <class Iterator>
bool next_is_cased(Iterator from, Iterator end) {
  from = std::find_if_not(from, end, is_case_ignorable);
  return from != end && is_cased(*from);
}

bool ends_a_word(std::u32string_view characters, std::size_t at) {
  return next_is_cased(characters.rend() - at, characters.rend()) &&
         !next_is_cased(characters.begin() + at + 1, characters.end());
}

}  // namespace

void require_utf8(std::string_view bytes, std::string_view what) {
  for_each_character(bytes, what, [](char32_t /*character*/) {});
}

std::string_view truncate(std::string_view utf8, std::size_t most_bytes) {
  const auto continues_a_character = [](char byte) { return (byte & 0xc0) == 0x80; };
  while (most_bytes < utf8.size() && continues_a_character(utf8[most_bytes])) --most_bytes;
  return utf8.substr(0, most_bytes);
}

std::u32string decode(std::string_view utf8) {
  std::u32string characters;
  for_each_character(utf8, "the text", [&](char32_t character) { characters += character; });
  return characters;
}

std::string encode(std::u32string_view characters) {
  std::string utf8;
  for (const char32_t character : characters) {
    utf8proc_uint8_t bytes[4];
    utf8.append(bytes, bytes + utf8proc_encode_char(character, bytes));
  }
  return utf8;
}

std::string nfc(std::string_view utf8) {
  utf8proc_uint8_t* composed = nullptr;
  const auto length = utf8proc_map(bytes_of(utf8), utf8.size(), &composed,
                                   utf8proc_option_t(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<void, void (*)(void*)> owner(composed, std::free);
  if (length < 0) fail("cannot normalise the text: ", utf8proc_errmsg(length));
  return {composed, composed + length};
}

Class class_of(char32_t character) {
  const char major = utf8proc_category_string(character)[0];
  if (major == 'L') return Class::letter;
  if (major == 'N') return Class::number;
  const bool is_spacing_control = (character >= U'\t' && character <= U'\r') || character == 0x85;
  return major == 'Z' || is_spacing_control ? Class::space : Class::other;
}

std::u32string lowercase(std::u32string_view characters, FinalSigma final_sigma) {
  std::u32string lower;
  for (std::size_t at = 0; at < characters.size(); ++at) {
    const char32_t character = characters[at];
    if (character == U'İ') {
      lower += U"i\u0307";  // the only character whose lower case is two
    } else if (character == U'Σ' && final_sigma == FinalSigma::yes && ends_a_word(characters, at)) {
      lower += U'ς';
    } else {
      lower += static_cast<char32_t>(utf8proc_tolower(character));
    }
  }
  return lower;
}

std::u32string collapse_spaces(std::u32string_view characters) {
  std::u32string collapsed;
  for (const char32_t character : characters) {
    if (class_of(character) != Class::space) {
      collapsed += character;
    } else if (!collapsed.ends_with(U' ')) {
      collapsed += U' ';
    }
  }
  return collapsed;
}

}  // namespace vit::unicode
