/// Image files. The content decides the kind, not the name.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "vit/core/api.hpp"
#include "vit/image/image.hpp"
#include "vit/image/image_kind.hpp"
#include "vit/image/reduced.hpp"
#include "vit/io/file.hpp"

#ifdef VIT_DEFINE_PIXELS
#include "vit/image/codecs/stb_decoder.hpp"
#endif

namespace vit {

inline constexpr std::uint64_t kMostImageFileBytes = std::uint64_t{1} << 30;

namespace detail {
VIT_API ReducedImage decode(std::string_view bytes, SizeNeeded size_needed, PixelFormat format,
                            const std::string& source);
}

/// Whether this build has a decoder for the kind.
VIT_API bool can_decode(ImageKind kind);

/// "libjpeg-turbo" or "stb_image". Their pixels differ slightly.
VIT_API std::string jpeg_decoder();

/// As `decode_image`, for an image that will be shrunk. With libjpeg-turbo, a JPEG comes at 1/2,
/// 1/4 or 1/8 of its size if that leaves twice the size needed.
inline ReducedImage decode_reduced(std::string_view bytes, SizeNeeded size_needed,
                                   PixelFormat format = PixelFormat::rgb,
                                   const std::string& source = "the image") {
  expect_cpu_for_pixels();
  return detail::decode(bytes, size_needed, format, source);
}

/// The image in a file's bytes, turned upright as its EXIF data says. Of 16 bits the upper 8 are
/// kept, and of an animation the first frame. `source` names the bytes in errors.
inline Image decode_image(std::string_view bytes, PixelFormat format = PixelFormat::rgb,
                          const std::string& source = "the image") {
  return decode_reduced(bytes, {}, format, source).pixels;
}

inline Image load_image(const Path& path, PixelFormat format = PixelFormat::rgb) {
  return decode_image(read_file(path, kMostImageFileBytes), format, text(path));
}

VIT_API std::string encode_png(const ImageView& image);
VIT_API std::string encode_jpeg(const ImageView& image, int quality = 85);

inline void save_png(const ImageView& image, const Path& path) {
  write_file(path, encode_png(image));
}

#ifdef VIT_DEFINE_PIXELS
namespace detail {

using Decoder = StoredImage (*)(const EncodedImage&);

/// Null if this build has none.
inline Decoder decoder_of(ImageKind kind) {
#ifdef VIT_WITH_JPEG
  if (kind == ImageKind::jpeg) return decode_jpeg;
#endif
#ifdef VIT_WITH_WEBP
  if (kind == ImageKind::webp) return decode_webp;
#endif
#ifdef VIT_WITH_TIFF
  if (kind == ImageKind::tiff) return decode_tiff;
#endif
#ifdef VIT_WITH_HEIF
  if (kind == ImageKind::heic || kind == ImageKind::avif) return decode_heif;
#endif
  return kind == ImageKind::jpeg || kind == ImageKind::png || kind == ImageKind::bmp ||
                 kind == ImageKind::gif
             ? decode_with_stb
             : nullptr;
}

inline void append_to_string(void* to, void* bytes, int count) {
  static_cast<std::string*>(to)->append(static_cast<const char*>(bytes), count);
}

}  // namespace detail

VIT_API bool can_decode(ImageKind kind) { return detail::decoder_of(kind) != nullptr; }

VIT_API std::string jpeg_decoder() {
  return detail::decoder_of(ImageKind::jpeg) == detail::decode_with_stb ? "stb_image"
                                                                        : "libjpeg-turbo";
}

VIT_API ReducedImage detail::decode(std::string_view bytes, SizeNeeded size_needed,
                                    PixelFormat format, const std::string& source) {
  const ImageKind kind = expect_decodable(bytes, source);
  const Decoder decoder = decoder_of(kind);
  if (decoder == nullptr) {
    fail(source, " is in the ", kind, " format, which this build cannot read: that needs ",
         "vit::compiled, built with ",
         kind == ImageKind::webp   ? "libwebp"
         : kind == ImageKind::tiff ? "libtiff"
                                   : "libheif");
  }
  auto [image, orientation] = decoder({bytes, source, format, size_needed});
  if (image.pixels.format() != format) image.pixels = Image(image.pixels, format);
  return exif::upright(std::move(image), orientation);
}

VIT_API std::string encode_png(const ImageView& image) {
  const int channels = image.channels();
  const Image packed(image, channels == 1   ? PixelFormat::grey
                            : channels == 3 ? PixelFormat::rgb
                                            : PixelFormat::rgba);
  std::string file;
  require(stb::stbi_write_png_to_func(
              detail::append_to_string, &file, static_cast<int>(image.width()),
              static_cast<int>(image.height()), channels, packed.row(0), 0) != 0,
          "encode_png: out of memory");
  return file;
}

VIT_API std::string encode_jpeg(const ImageView& image, int quality) {
  require(std::max(image.width(), image.height()) <= 0xffff,
          "encode_jpeg: a side has more than 65,535 pixels");
  const Image packed(image, PixelFormat::rgb);
  std::string file;
  stb::stbi_write_jpg_to_func(detail::append_to_string, &file, static_cast<int>(image.width()),
                              static_cast<int>(image.height()), 3, packed.row(0), quality);
  return file;
}

#endif

}  // namespace vit
