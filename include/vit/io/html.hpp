/// Pieces of a page that needs no other file.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "vit/core/error.hpp"
#include "vit/io/png.hpp"

namespace vit::html {

/// Text that stays text, in an element or an attribute.
inline std::string escape(std::string_view content) {
  std::string escaped;
  for (const char c : content) {
    const bool special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    escaped += special ? text("&#", int{c}, ';') : std::string(1, c);
  }
  return escaped;
}

/// An `<img>` with its pixels inside it, as a percent-encoded PNG.
inline std::string image(std::span<const std::uint8_t> rgb, int width, int height,
                         std::string_view description) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string element = text("<img alt=\"", escape(description), "\" src=\"data:image/png,");
  for (const unsigned char byte : encode_png(rgb, width, height))
    element += {'%', kDigits[byte >> 4], kDigits[byte & 15]};
  return element + "\">";
}

}  // namespace vit::html
