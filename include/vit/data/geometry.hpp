/// Resizing, cropping, flipping and turning pictures. For RGB and grey, the bytes are Pillow's.
#pragma once

#include <array>

#include "vit/core/api.hpp"
#include "vit/core/image.hpp"
#include "vit/data/resampling.hpp"

namespace vit {

/// A pixel, in the order of its picture's channels.
using Fill = std::array<std::uint8_t, 4>;

/// The box `window` of the picture resized to `size`; nothing else of it is computed. Where the
/// window leaves the picture, it has `fill`.
VIT_API Image resize(const ImageView& image, ImageSize size, Filter filter, const Box& window,
                     const Fill& fill = {});

inline Image resize(const ImageView& image, ImageSize size, Filter filter = Filter::bilinear) {
  return resize(image, size, filter, {.size = size});
}

/// Where the box leaves the picture, it is black.
inline Image crop(const ImageView& image, const Box& box) {
  return resize(image, image.size(), Filter::nearest, box);
}

VIT_API Image flip_horizontally(const ImageView& image);

/// Counter-clockwise about the centre, from the nearest pixels. The corners come out black.
VIT_API Image rotate(const ImageView& image, double degrees);

/// The size with the same shape whose short side is `side`. The long one is rounded down.
inline ImageSize with_short_side(ImageSize size, Index side) {
  if (size.width <= size.height) return {side * size.height / size.width, side};
  return {side, side * size.width / size.height};
}

/// Where a box stands in the middle, when the margin is odd.
enum class Centring : std::uint8_t { torchvision, transformers };
constexpr std::array<std::string_view, 2> names_of(Centring /*type*/) {
  return {"torchvision", "transformers"};
}

inline Box centred(ImageSize size, ImageSize within, Centring centring = Centring::torchvision) {
  const auto offset = [centring](Index margin) {
    if (centring == Centring::transformers) return margin >> 1;  // down
    return margin < 0
               ? margin / 2
               : static_cast<Index>(std::nearbyint(0.5 * static_cast<double>(margin)));  // to even
  };
  return {offset(within.height - size.height), offset(within.width - size.width), size};
}

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/data/geometry.impl.hpp"
#endif
