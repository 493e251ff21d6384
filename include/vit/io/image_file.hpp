/// JPEG, PNG, BMP and GIF files. The content decides the kind, not the name.
#pragma once

#include <string>
#include <string_view>

#include "vit/core/api.hpp"
#include "vit/core/file.hpp"
#include "vit/core/image.hpp"
#include "vit/io/image_kind.hpp"

namespace vit {

inline constexpr std::uint64_t kMostImageFileBytes = std::uint64_t{1} << 30;

namespace detail {
VIT_API Image decode(std::string_view bytes, PixelFormat format, const std::string& source);
}

/// The picture in a file's bytes, turned upright as its EXIF data says. Of 16 bits the upper 8 are
/// kept, and of an animation the first frame. `source` names the bytes in errors.
inline Image decode_image(std::string_view bytes, PixelFormat format = PixelFormat::rgb,
                          const std::string& source = "the picture") {
  expect_cpu_for_pixels();
  return detail::decode(bytes, format, source);
}

inline Image load_image(const Path& path, PixelFormat format = PixelFormat::rgb) {
  return decode_image(read_file(path, kMostImageFileBytes), format, text(path));
}

VIT_API std::string encode_png(const ImageView& image);
VIT_API std::string encode_jpeg(const ImageView& image, int quality = 85);

inline void save_png(const ImageView& image, const Path& path) {
  write_file(path, encode_png(image));
}

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/io/image_file.impl.hpp"
#endif
