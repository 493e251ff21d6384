/// A private copy of stb_image and stb_image_write, in `vit::stb`. It leaves a user's own copy and
/// its settings alone, before or after this header.
#pragma once

// What stb includes, so that it is not included inside the namespace below.
// NOLINTBEGIN(modernize-deprecated-headers)
#include <assert.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
// NOLINTEND(modernize-deprecated-headers)
#if defined(_MSC_VER)
#include <intrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

// stb is configured by macros, which no namespace contains. So each one that stb reads or sets is
// saved, cleared and restored. A macro cannot expand to `#undef`, hence the second list.
// clang-format off
#define VIT_STB_MACROS(F) \
  F("STBI_INCLUDE_STB_IMAGE_H") F("STB_IMAGE_IMPLEMENTATION") F("STBIDEF") \
  F("STBI_FAILURE_USERMSG") F("STBI_NO_FAILURE_STRINGS") F("STBI_MAX_DIMENSIONS") \
  F("STBI_ASSERT") F("STBI_MALLOC") F("STBI_REALLOC") F("STBI_REALLOC_SIZED") F("STBI_FREE") \
  F("stbi__err") F("STBI_NO_STDIO") F("STBI_NO_LINEAR") F("STBI_NO_ZLIB") F("STBI_NO_JPEG") \
  F("STBI_NO_PNG") F("STBI_NO_BMP") F("STBI_NO_GIF") F("STBI_NO_PSD") F("STBI_NO_TGA") \
  F("STBI_NO_HDR") F("STBI_NO_PIC") F("STBI_NO_PNM") F("STBI_ONLY_ZLIB") F("STBI_ONLY_JPEG") \
  F("STBI_ONLY_PNG") F("STBI_ONLY_BMP") F("STBI_ONLY_GIF") F("STBI_ONLY_PSD") F("STBI_ONLY_TGA") \
  F("STBI_ONLY_HDR") F("STBI_ONLY_PIC") F("STBI_ONLY_PNM") F("INCLUDE_STB_IMAGE_WRITE_H") \
  F("STB_IMAGE_WRITE_IMPLEMENTATION") F("STBI_WRITE_NO_STDIO") F("STBIWDEF") \
  F("STBI_NO_THREAD_LOCALS") F("STBIW_MALLOC") F("STBIW_REALLOC") F("STBIW_REALLOC_SIZED") \
  F("STBIW_FREE") F("STBIW_MEMMOVE") F("STBIW_ASSERT") F("STBIW_ZLIB_COMPRESS") \
  F("STBIW_CRC32")
// clang-format on
#define VIT_PRAGMA(text) _Pragma(#text)
#define VIT_PUSH_MACRO(name) VIT_PRAGMA(push_macro(name))
#define VIT_POP_MACRO(name) VIT_PRAGMA(pop_macro(name))

VIT_STB_MACROS(VIT_PUSH_MACRO)
#undef STBI_INCLUDE_STB_IMAGE_H
#undef STB_IMAGE_IMPLEMENTATION
#undef STBIDEF
#undef STBI_FAILURE_USERMSG
#undef STBI_NO_FAILURE_STRINGS
#undef STBI_MAX_DIMENSIONS
#undef STBI_ASSERT
#undef STBI_MALLOC
#undef STBI_REALLOC
#undef STBI_REALLOC_SIZED
#undef STBI_FREE
#undef stbi__err
#undef STBI_NO_STDIO
#undef STBI_NO_LINEAR
#undef STBI_NO_ZLIB
#undef STBI_NO_JPEG
#undef STBI_NO_PNG
#undef STBI_NO_BMP
#undef STBI_NO_GIF
#undef STBI_NO_PSD
#undef STBI_NO_TGA
#undef STBI_NO_HDR
#undef STBI_NO_PIC
#undef STBI_NO_PNM
#undef STBI_ONLY_ZLIB
#undef STBI_ONLY_JPEG
#undef STBI_ONLY_PNG
#undef STBI_ONLY_BMP
#undef STBI_ONLY_GIF
#undef STBI_ONLY_PSD
#undef STBI_ONLY_TGA
#undef STBI_ONLY_HDR
#undef STBI_ONLY_PIC
#undef STBI_ONLY_PNM
#undef INCLUDE_STB_IMAGE_WRITE_H
#undef STB_IMAGE_WRITE_IMPLEMENTATION
#undef STBI_WRITE_NO_STDIO
#undef STBIWDEF
#undef STBI_NO_THREAD_LOCALS
#undef STBIW_MALLOC
#undef STBIW_REALLOC
#undef STBIW_REALLOC_SIZED
#undef STBIW_FREE
#undef STBIW_MEMMOVE
#undef STBIW_ASSERT
#undef STBIW_ZLIB_COMPRESS
#undef STBIW_CRC32

#define STB_IMAGE_IMPLEMENTATION
#define STBIDEF extern "C++"
#define STBI_FAILURE_USERMSG
#define STBI_ASSERT(condition) static_cast<void>(0)  // some fire on damaged files
#define STBI_MALLOC(bytes) calloc(bytes, 1)          // a damaged file must not show old memory
#define STBI_REALLOC vit::stb::grow
#define STBI_FREE free
#define STBI_NO_STDIO
#define STBI_NO_LINEAR
#ifndef VIT_WITH_JPEG
#define STBI_ONLY_JPEG
#endif
#define STBI_ONLY_PNG
#define STBI_ONLY_BMP
#define STBI_ONLY_GIF
#define STB_IMAGE_WRITE_IMPLEMENTATION
#define STBI_WRITE_NO_STDIO
#define STBIWDEF extern

namespace vit::stb {

struct Growth {
  size_t most_bytes = 0;
  bool refused = false;
};

inline thread_local Growth growth;

inline void* grow(void* block, size_t bytes) {
  if (bytes <= growth.most_bytes) return realloc(block, bytes);
  growth.refused = true;
  return nullptr;
}

namespace {  // NOLINT(google-build-namespaces)
#include <stb_image.h>
#include <stb_image_write.h>
}  // namespace
}  // namespace vit::stb

VIT_STB_MACROS(VIT_POP_MACRO)
