/// What each format's decoder takes and gives.
#pragma once

#include <string>
#include <string_view>

#include "vit/image/reduced.hpp"

namespace vit::detail {

struct EncodedImage {
  std::string_view bytes;
  const std::string& source;  ///< names the bytes in errors
  PixelFormat format;         ///< the caller's; a decoder may give another
  SizeNeeded size_needed;     ///< if it is empty, every pixel is
};

struct StoredImage {
  ReducedImage image;
  int orientation = 1;  ///< as in EXIF, and not yet applied
};

// These are in src/codecs. cmake/codecs.cmake compiles each one whose library it finds.
StoredImage decode_jpeg(const EncodedImage& file);
StoredImage decode_webp(const EncodedImage& file);
StoredImage decode_tiff(const EncodedImage& file);
StoredImage decode_heif(const EncodedImage& file);

}  // namespace vit::detail
