/// Pieces of a page that needs no other file.
#pragma once

#include <string>
#include <string_view>

#include "vit/core/error.hpp"
#include "vit/image/image_file.hpp"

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

/// Any bytes as a part of a URL's path.
inline std::string percent_encode(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string encoded;
  for (const unsigned char byte : bytes) encoded += {'%', kDigits[byte >> 4], kDigits[byte & 15]};
  return encoded;
}

/// The URL of a file on this machine, from its absolute path.
inline std::string file_url(const Path& file) {
  const std::string root = escape(utf8(file.root_name()));  // on Windows, "C:" or "//server"
  std::string url = "file://" + (root.empty() ? "" : '/' + root);
  for (const Path& name : file.relative_path()) url += '/' + percent_encode(utf8(name));
  return url;
}

/// An `<img>` with its pixels inside it: a PNG if it is tiny, else a JPEG.
inline std::string image(const ImageView& image, std::string_view description) {
  const bool tiny = image.width() <= 64;
  return text("<img alt=\"", escape(description), "\" src=\"data:image/", tiny ? "png," : "jpeg,",
              percent_encode(tiny ? encode_png(image) : encode_jpeg(image)), "\">");
}

}  // namespace vit::html
