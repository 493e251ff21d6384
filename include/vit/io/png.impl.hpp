#pragma once

// What stb includes, so that it is not included inside the namespace below.
#include <cassert>
#include <cmath>
#include <cstdarg>
#include <cstdlib>
#include <cstring>
// NOLINTBEGIN(modernize-deprecated-headers)
#include <math.h>
#include <stdlib.h>
#include <string.h>
// NOLINTEND(modernize-deprecated-headers)

#include "vit/core/error.hpp"
#include "vit/io/png.hpp"

// A private copy of stb_image_write, which leaves a user's own copy and its macros alone.
#pragma push_macro("INCLUDE_STB_IMAGE_WRITE_H")
#pragma push_macro("STB_IMAGE_WRITE_IMPLEMENTATION")
#pragma push_macro("STBI_WRITE_NO_STDIO")
#pragma push_macro("STBIWDEF")
#undef INCLUDE_STB_IMAGE_WRITE_H
#undef STB_IMAGE_WRITE_IMPLEMENTATION
#undef STBI_WRITE_NO_STDIO
#undef STBIWDEF
#define STB_IMAGE_WRITE_IMPLEMENTATION
#define STBI_WRITE_NO_STDIO
#define STBIWDEF extern
namespace vit::stb {
namespace {  // NOLINT(google-build-namespaces)
#include <stb_image_write.h>
}
}  // namespace vit::stb
#pragma pop_macro("INCLUDE_STB_IMAGE_WRITE_H")
#pragma pop_macro("STB_IMAGE_WRITE_IMPLEMENTATION")
#pragma pop_macro("STBI_WRITE_NO_STDIO")
#pragma pop_macro("STBIWDEF")

namespace vit {

VIT_API std::string encode_png(std::span<const std::uint8_t> rgb, int width, int height) {
  require(std::ssize(rgb) == std::int64_t{3} * width * height, "encode_png: ", rgb.size(),
          " bytes are not a picture of ", width, " by ", height);
  std::string file;
  const auto append = [](void* to, void* bytes, int count) {
    static_cast<std::string*>(to)->append(static_cast<const char*>(bytes), count);
  };
  require(stb::stbi_write_png_to_func(append, &file, width, height, 3, rgb.data(), 3 * width) != 0,
          "encode_png: out of memory");
  return file;
}

}  // namespace vit
