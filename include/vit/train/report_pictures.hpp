/// The report's pictures: samples, and where the class token looks in them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "vit/core/tensor.hpp"
#include "vit/io/html.hpp"

namespace vit::detail {

inline bool is_picture(const Shape& sample) {
  return sample.rank() == 3 && (sample[0] == 1 || sample[0] == 3);
}

/// The class token's attention to each patch, averaged over the heads, from one sample's [1, heads,
/// N, N].
inline std::vector<float> class_token_attention(const Tensor& map) {
  const std::vector<float> weights = map.to_vector();
  const Index tokens = map.dim(3);
  std::vector<float> patches(tokens - 1);
  for (Index head = 0; head < map.dim(1); ++head) {
    for (Index patch = 0; patch + 1 < tokens; ++patch)
      patches[patch] += weights[head * tokens * tokens + 1 + patch];
  }
  return patches;
}

/// One image [1, C, H, W], stretched to full contrast. `heat`, if given, has a value for each
/// square of a grid over it, and tints the squares.
inline std::string picture(const Tensor& image, const std::string& description,
                           const std::vector<float>& heat = {}) {
  constexpr float kTint[] = {1.0F, 0.45F, 0.0F};
  const Index channels = image.dim(1);
  const Index height = image.dim(2);
  const Index width = image.dim(3);
  const std::span<const float> values = image.values();
  const auto [darkest, brightest] = std::minmax_element(values.begin(), values.end());
  const float contrast = std::max(*brightest - *darkest, 1e-20F);
  const Index grid = std::lround(std::sqrt(heat.size()));
  const float hottest =
      heat.empty() ? 1 : std::max(*std::max_element(heat.begin(), heat.end()), 1e-20F);

  std::vector<std::uint8_t> rgb;
  for (Index y = 0; y < height; ++y) {
    for (Index x = 0; x < width; ++x) {
      const float tint =
          heat.empty() ? 0 : 0.75F * heat[y * grid / height * grid + x * grid / width] / hottest;
      for (Index colour = 0; colour < 3; ++colour) {
        const float value =
            (values[(colour % channels * height + y) * width + x] - *darkest) / contrast;
        rgb.push_back(
            static_cast<std::uint8_t>(std::lround(255 * (value + tint * (kTint[colour] - value)))));
      }
    }
  }
  return html::image(rgb, static_cast<int>(width), static_cast<int>(height), description);
}

}  // namespace vit::detail
