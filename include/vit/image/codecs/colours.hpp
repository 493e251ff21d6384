/// Conversions to RGB that several formats need, rounded as Pillow's are.
#pragma once

#include <algorithm>
#include <cstdint>

#include "vit/core/shape.hpp"

namespace vit::detail {

/// Red from cyan and black, green from magenta, or blue from yellow.
constexpr std::uint8_t light_left(int ink, int black) {
  const int white = 255 - black;
  return static_cast<std::uint8_t>(white - (ink * white + 127) / 255);
}

/// Divides RGBA's colours by their alpha.
inline void unpremultiply(std::uint8_t* pixel, Index pixels) {
  for (; pixels > 0; --pixels, pixel += 4) {
    for (int i = 0; i < 3; ++i)
      pixel[i] =
          pixel[3] == 0 ? 0 : static_cast<std::uint8_t>(std::min(pixel[i] * 255 / pixel[3], 255));
  }
}

}  // namespace vit::detail
