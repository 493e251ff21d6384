/// Which way up an image is stored.
#pragma once

#include <algorithm>
#include <charconv>
#include <string_view>
#include <utility>

#include <zlib.h>

#include "vit/image/codecs/chunks.hpp"
#include "vit/image/reduced.hpp"
#include "vit/image/vectorized.hpp"

namespace vit::detail::exif {

/// From EXIF's TIFF structure, or 0 if it has none.
inline std::uint64_t orientation_in_tiff(std::string_view tiff) {
  constexpr std::uint64_t kOrientationTag = 0x112;
  constexpr std::uint64_t kLong = 4;
  const Bytes bytes{tiff, tiff.starts_with("MM")};
  const std::uint64_t directory = bytes.number(4, 4);
  for (std::uint64_t i = 0; i < bytes.number(directory, 2); ++i) {
    const std::uint64_t entry = directory + 2 + 12 * i;  // tag, type, count, value
    if (entry >= tiff.size()) break;
    if (bytes.number(entry, 2) == kOrientationTag)
      return bytes.number(entry + 8, bytes.number(entry + 2, 2) == kLong ? 4 : 2);
  }
  return 0;
}

/// From XMP's text, or 0 if it has none.
inline std::uint64_t orientation_in_xmp(std::string_view xmp) {
  for (const std::string_view key : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
    if (const std::size_t at = xmp.find(key); at != std::string_view::npos)
      return Bytes{xmp}.number(at + key.size(), 1) - '0';
  }
  return 0;
}

/// 1 for upright, to 8. As in Pillow, XMP's word counts where EXIF has none.
inline int chosen(std::uint64_t in_exif, std::uint64_t in_xmp) {
  const std::uint64_t found = in_exif != 0 ? in_exif : in_xmp;
  return found >= 1 && found <= 8 ? static_cast<int>(found) : 1;
}

inline constexpr std::string_view kExifStart("Exif\0\0", 6);
inline constexpr std::string_view kExifTextKey("Raw profile type exif\0", 22);

/// ImageMagick puts EXIF in a PNG's text chunk: three lines, and then its bytes in hexadecimal.
inline std::string exif_in_text(std::string_view chunk) {
  std::string content(chunk.substr(4 + kExifTextKey.size()));
  if (chunk.starts_with("zTXt")) {
    const std::string_view packed = Bytes{chunk}.part(5 + kExifTextKey.size());
    uLongf size = 1 << 18;  // its start is enough
    content.assign(size, '\0');
    uncompress(reinterpret_cast<Bytef*>(content.data()), &size,
               reinterpret_cast<const Bytef*>(packed.data()), static_cast<uLong>(packed.size()));
    content.resize(size);
  }
  std::size_t at = 0;
  for (int line = 0; line < 3; ++line) at = content.find('\n', at) + 1;
  std::string bytes;
  for (unsigned char byte = 0; at + 1 < content.size(); at += content[at] == '\n' ? 1 : 2) {
    if (std::from_chars(&content[at], &content[at] + 2, byte, 16).ec == std::errc{})
      bytes += static_cast<char>(byte);
  }
  return bytes;
}

/// From a WebP file's two chunks.
inline int orientation(std::string_view exif, std::string_view xmp) {
  if (exif.starts_with(kExifStart)) exif.remove_prefix(kExifStart.size());
  return chosen(orientation_in_tiff(exif), orientation_in_xmp(xmp));
}

/// From a whole JPEG or PNG file.
inline int orientation(std::string_view file) {
  std::uint64_t in_exif = 0;
  std::uint64_t in_xmp = 0;
  const auto read = [&](std::string_view content, std::string_view exif_start) {
    if (in_exif == 0 && content.starts_with(exif_start))
      in_exif = orientation_in_tiff(content.substr(exif_start.size()));
    if (in_xmp == 0) in_xmp = orientation_in_xmp(content);
  };
  if (file.starts_with("\xff\xd8")) {
    for_each_jpeg_segment(file, [&](std::uint64_t marker, std::string_view content) {
      if (marker == 0xe1) read(content, kExifStart);
    });
  } else if (file.starts_with("\x89PNG")) {
    bool text_was_read = false;  // one is enough, and thousands would take long to unpack
    for_each_png_chunk(file, [&](std::string_view chunk, std::uint64_t /*checksum*/) {
      if (chunk.starts_with("eXIf") || chunk.starts_with("iTXt")) read(chunk, "eXIf");
      const bool is_text = chunk.starts_with("tEXt") || chunk.starts_with("zTXt");
      if (is_text && chunk.substr(4).starts_with(kExifTextKey) &&
          !std::exchange(text_was_read, true))
        read(exif_in_text(chunk), kExifStart);
    });
  }
  return chosen(in_exif, in_xmp);
}

/// 5 to 8 are 1 to 4 with the axes swapped first.
inline ImageSize upright(ImageSize stored, int orientation) {
  return orientation > 4 ? ImageSize(stored.width, stored.height) : stored;
}

inline ReducedImage upright(ReducedImage image, int orientation) {
  if (orientation == 1) return image;
  const ImageView stored = image.pixels;
  // Mirrors are along the stored axes.
  const bool mirrors_x = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool mirrors_y =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const int channels = stored.channels();
  const std::uint8_t* corner = stored.row(mirrors_y ? stored.height() - 1 : 0) +
                               (mirrors_x ? stored.row_bytes() - channels : 0);
  Index across = mirrors_x ? -channels : channels;
  Index down = mirrors_y ? -stored.stride() : stored.stride();
  // A mirror brings the pixels that the original only partly covers to the front.
  Box original{mirrors_y ? image.factor * stored.height() - image.original.size.height : 0,
               mirrors_x ? image.factor * stored.width() - image.original.size.width : 0,
               upright(image.original.size, orientation)};
  if (orientation > 4) {
    std::swap(across, down);
    std::swap(original.top, original.left);
  }

  Image turned(upright(stored.size(), orientation), stored.format());
  with_channels(channels, [&turned, corner, across, down]<int Channels>() {
    constexpr Index kBand = 64;  // columns: their rows of the source stay in cache
    for (Index left = 0; left < turned.width(); left += kBand) {
      const Index right = std::min(left + kBand, turned.width());
      for (Index y = 0; y < turned.height(); ++y) {
        std::uint8_t* row = turned.row(y);
        for (Index x = left; x < right; ++x)
          std::memcpy(row + x * Channels, corner + y * down + x * across, Channels);
      }
    }
  });
  return {std::move(turned), image.factor, original};
}

}  // namespace vit::detail::exif
