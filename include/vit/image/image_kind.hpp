/// The formats of image files, told apart by their first bytes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "vit/core/named_enum.hpp"
#include "vit/image/codecs/chunks.hpp"

namespace vit {

enum class ImageKind : std::uint8_t { jpeg, png, bmp, gif, webp, tiff, heic, avif };
constexpr std::array<std::string_view, 8> names_of(ImageKind /*type*/) {
  return {"JPEG", "PNG", "BMP", "GIF", "WebP", "TIFF", "HEIC", "AVIF"};
}

/// So many of a file's first bytes are enough for `image_kind`.
inline constexpr std::size_t kImageSignatureBytes = 64;

namespace detail {

/// Videos start with an `ftyp` box too. Its brands say what the file is.
inline std::optional<ImageKind> kind_by_brands(const Bytes& file) {
  const std::string_view box = file.part(0, file.number(0, 4)).substr(0, kImageSignatureBytes);
  std::optional<ImageKind> kind;
  for (std::size_t at = 8; at + 4 <= box.size(); at += 4) {
    const std::string_view brand = box.substr(at, 4);
    if (brand == "avif" || brand == "avis") return ImageKind::avif;
    if (brand == "heic" || brand == "heix" || brand == "mif1") kind = ImageKind::heic;
  }
  return kind;
}

}  // namespace detail

/// Nothing if the bytes start like none of them.
inline std::optional<ImageKind> image_kind(std::string_view bytes) {
  using namespace std::string_view_literals;
  const detail::Bytes file{bytes};
  if (bytes.starts_with("\xff\xd8\xff")) return ImageKind::jpeg;
  if (bytes.starts_with("\x89PNG")) return ImageKind::png;
  if (bytes.starts_with("BM")) return ImageKind::bmp;
  if (bytes.starts_with("GIF8")) return ImageKind::gif;
  if (bytes.starts_with("RIFF") && file.part(8, 4) == "WEBP") return ImageKind::webp;
  for (const std::string_view start : {"II*\0"sv, "MM\0*"sv, "II+\0"sv, "MM\0+"sv}) {  // +: BigTIFF
    if (bytes.starts_with(start)) return ImageKind::tiff;
  }
  return file.part(4, 4) == "ftyp" ? detail::kind_by_brands(file) : std::nullopt;
}

}  // namespace vit
