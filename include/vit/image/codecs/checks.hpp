/// What is checked in an image's file before its decoder gets it.
#pragma once

#include <zlib.h>

#include "vit/image/codecs/chunks.hpp"
#include "vit/image/codecs/decoder.hpp"
#include "vit/image/image_kind.hpp"

namespace vit::detail {

/// Refuses the files for which a decoder would give wrong pixels and no error.
inline ImageKind expect_decodable(std::string_view bytes, const std::string& source) {
  require(!bytes.empty(), source, " is empty");
  const std::optional<ImageKind> kind = image_kind(bytes);
  if (!kind) fail(source, " is not a JPEG, PNG, BMP, GIF, WebP, TIFF, HEIC or AVIF image");
  if (kind == ImageKind::png) {
    const auto side = [&](int at) { return static_cast<Index>(Bytes{bytes}.number(at, 4)); };
    if (Bytes{bytes}.part(12, 4) == "IHDR" && bytes.size() >= 24)
      ImageSize(side(20), side(16)).checked(source);
    for_each_png_chunk(bytes, [&](std::string_view chunk, std::uint64_t checksum) {
      require(!chunk.starts_with("CgBI"), source,
              " is in Apple's own variant of PNG, for iOS apps; convert it");
      const bool critical = chunk[0] < 'a';
      require(!critical || crc32_z(0, reinterpret_cast<const Bytef*>(chunk.data()), chunk.size()) ==
                               checksum,
              source, " is damaged: a chunk does not match its checksum");
    });
  } else if (kind == ImageKind::jpeg) {
    bool four_inks = false;
    bool says_which = false;
    const bool has_pixels =
        for_each_jpeg_segment(bytes, [&](std::uint64_t marker, std::string_view content) {
          if (marker >= 0xc0 && marker <= 0xc2) four_inks = Bytes{content}.number(5, 1) == 4;
          if (marker == 0xee && content.starts_with("Adobe")) says_which = true;
        });
    require(has_pixels, source, " is cut short: it has no pixels");
    require(!four_inks || says_which, source,
            " has four channels, and no Adobe marker that says what they are");
  }
  return *kind;
}

/// At best a JPEG takes a bit for 8 × 8 pixels.
inline constexpr Index kMostJpegPixelsAByte = 512;
/// The most bytes that one compressed byte can stand for.
inline constexpr Index kMostDeflateRatio = 1032;
inline constexpr Index kMostLzwRatio = 2731;

/// A decoder takes memory and time for the size that a header claims, whatever follows it.
inline void expect_to_hold(const EncodedImage& file, ImageSize size, Index most_pixels_a_byte) {
  constexpr Index kAlwaysFine = Index{1} << 22;  // as a GIF's screen may be larger than its frames
  size.checked(file.source);
  const Index most = std::min(most_pixels_a_byte, ImageSize::kMostPixels) * std::ssize(file.bytes);
  require(size.height * size.width <= std::max(kAlwaysFine, most), file.source,
          " is cut short or damaged: its ", file.bytes.size(), " bytes cannot hold ", size.width,
          " by ", size.height, " pixels");
}

}  // namespace vit::detail
