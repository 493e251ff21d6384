/// Changes of colour, in place, as torchvision makes them on Pillow's images; and pixels as floats.
/// A factor of 1 changes nothing. Images must be RGB or grey.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "vit/core/api.hpp"
#include "vit/core/random.hpp"
#include "vit/image/image.hpp"
#include "vit/image/vectorized.hpp"

namespace vit {

VIT_API void adjust_brightness(Image& image, float factor);
VIT_API void adjust_contrast(Image& image, float factor);
VIT_API void adjust_saturation(Image& image, float factor);

/// Turns the colour wheel by this share of a full turn. The result is torchvision's for tensors.
VIT_API void adjust_hue(Image& image, float turns);

/// As a transform.
struct Grayscale {
  Image operator()(const Image& image, Random& /*random*/) const {
    return {image, PixelFormat::grey};
  }
};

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

#ifdef VIT_DEFINE_PIXELS
namespace detail {

/// Checks the arguments. True for RGB, and false for grey.
inline bool check_for_colour(const char* who, const Image& image, float factor = 1) {
  require(image.format() == PixelFormat::rgb || image.format() == PixelFormat::grey, who,
          ": the image must be RGB or grey");
  require(std::abs(factor) <= 1e6F, who, ": the factor is ", factor);
  return image.format() == PixelFormat::rgb;
}

/// From `base` towards `value` and perhaps past it, rounded down.
VIT_ALWAYS_INLINE std::uint8_t blend(int base, int value, float factor) {
  const float mixed = static_cast<float>(base) + factor * static_cast<float>(value - base);
  return static_cast<std::uint8_t>(std::clamp(static_cast<int>(mixed), 0, 255));
}

}  // namespace detail

VIT_API void adjust_brightness(Image& image, float factor) {
  detail::check_for_colour("adjust_brightness", image, factor);
  for (std::uint8_t& value : image.bytes()) value = detail::blend(0, value, factor);
}

VIT_API void adjust_contrast(Image& image, float factor) {
  const std::span<std::uint8_t> bytes = image.bytes();
  const Index pixels = image.height() * image.width();
  Index total = 0;
  if (detail::check_for_colour("adjust_contrast", image, factor)) {
    for (Index i = 0; i < pixels; ++i)
      total += luma(bytes[3 * i], bytes[3 * i + 1], bytes[3 * i + 2]);
  } else {
    for (const std::uint8_t value : bytes) total += value;
  }
  const auto mean = static_cast<int>((2 * total + pixels) / (2 * pixels));
  for (std::uint8_t& value : bytes) value = detail::blend(mean, value, factor);
}

VIT_API void adjust_saturation(Image& image, float factor) {
  if (!detail::check_for_colour("adjust_saturation", image, factor)) return;
  std::uint8_t* pixel = image.row(0);
  for (Index left = image.height() * image.width(); left > 0; --left, pixel += 3) {
    const int grey = luma(pixel[0], pixel[1], pixel[2]);
    for (int channel = 0; channel < 3; ++channel)
      pixel[channel] = detail::blend(grey, pixel[channel], factor);
  }
}

VIT_API void adjust_hue(Image& image, float turns) {
  if (!detail::check_for_colour("adjust_hue", image, turns)) return;
  // Hue in sixths of a turn, times the pixel's range: whole numbers, with no division.
  const int shift = static_cast<int>(6 * (turns - std::floor(turns)) * 0x1p12F);
  std::uint8_t* pixel = image.row(0);
  for (Index left = image.height() * image.width(); left > 0; --left, pixel += 3) {
    const int red = pixel[0];
    const int green = pixel[1];
    const int blue = pixel[2];
    const int most = std::max(std::max(red, green), blue);
    const int range = most - std::min(std::min(red, green), blue);
    const int hue = most == red     ? green - blue
                    : most == green ? 2 * range + blue - red
                                    : 4 * range + red - green;
    const int turned = hue + ((shift * range + (1 << 11)) >> 12);
    for (int channel = 0; channel < 3; ++channel) {
      int at = turned + (5 - 2 * channel) * range;
      at -= at >= 12 * range ? 12 * range : at >= 6 * range ? 6 * range : 0;
      pixel[channel] = static_cast<std::uint8_t>(
          most - std::max(std::min(std::min(at, 4 * range - at), range), 0));
    }
  }
}

VIT_API Planes to_planes(const Image& image, std::span<float> values) {
  require(values.size() == image.bytes().size(), "to_planes: an image of ",
          Shape{image.channels(), image.height(), image.width()}, " does not fill a sample of ",
          values.size(), " values; resize it first");
  const Index pixels = image.height() * image.width();
  const std::uint8_t* __restrict from = image.row(0);
  float* __restrict to = values.data();
  if (detail::check_for_colour("to_planes", image)) {
    detail::vectorized([=] {
      for (Index i = 0; i < pixels; ++i) {
        for (int channel = 0; channel < 3; ++channel)
          to[channel * pixels + i] = static_cast<float>(from[3 * i + channel]) / 255;
      }
    });
  } else {
    for (Index i = 0; i < pixels; ++i) to[i] = static_cast<float>(from[i]) / 255;
  }
  return {values, image.channels(), image.size()};
}

VIT_API void normalize(const Planes& planes, const std::vector<double>& mean,
                       const std::vector<double>& deviation) {
  require(std::ssize(mean) == planes.channels && deviation.size() == mean.size(),
          "normalize: ", mean.size(), " means and ", deviation.size(), " deviations for ",
          planes.channels, " channels");
  for (int channel = 0; channel < planes.channels; ++channel) {
    const auto shift = static_cast<float>(mean[channel]);
    const auto spread = static_cast<float>(deviation[channel]);
    require(spread > 0, "normalize: a deviation is ", spread);
    for (float& value : std::span(planes.plane(channel), planes.plane(channel + 1)))
      value = (value - shift) / spread;
  }
}

#endif

}  // namespace vit
