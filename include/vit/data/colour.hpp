/// Changes of colour, in place, as torchvision makes them on Pillow's images; and pixels as floats.
/// A factor of 1 changes nothing. Pictures must be RGB or grey.
#pragma once

#include <span>
#include <vector>

#include "vit/core/api.hpp"
#include "vit/core/image.hpp"

namespace vit {

VIT_API void adjust_brightness(Image& image, float factor);
VIT_API void adjust_contrast(Image& image, float factor);
VIT_API void adjust_saturation(Image& image, float factor);

/// Turns the colour wheel by this share of a full turn. The result is torchvision's for tensors.
VIT_API void adjust_hue(Image& image, float turns);

/// One sample's floats, [channels, height, width].
struct Planes {
  std::span<float> values;
  int channels;
  ImageSize size;

  float* plane(int channel) const { return values.data() + channel * size.height * size.width; }
};

/// Writes the pixels / 255, a plane a channel.
VIT_API Planes to_planes(const Image& image, std::span<float> values);

/// (value - mean) / deviation, by channel.
VIT_API void normalize(const Planes& planes, const std::vector<double>& mean,
                       const std::vector<double>& deviation);

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/data/colour.impl.hpp"
#endif
