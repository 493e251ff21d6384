/// Where a model looks, from `get_attention_maps` of one image, and heat maps that show it.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "vit/image/geometry.hpp"
#include "vit/models/config.hpp"

namespace vit {

/// A value for each patch, row by row.
struct PatchWeights {
  std::vector<float> values;
  ImageSize grid;
};

namespace detail {

/// How much of each of the last tokens the head sees. Attention pooling counts as a mean.
inline std::vector<float> pooled_tokens(const ViTConfig& config) {
  std::vector<float> shares(config.num_tokens());
  if (config.pooled_tokens() <= config.prefix_tokens()) {
    std::fill_n(shares.begin(), config.pooled_tokens(),
                1 / static_cast<float>(config.pooled_tokens()));
    return shares;
  }
  std::fill(shares.begin() + config.prefix_tokens(), shares.end(),
            1 / static_cast<float>(config.num_patches()));
  if (config.pooling == Pooling::class_and_mean) shares[0] = 1;
  return shares;
}

/// What tokens with these shares take from each token, on average over some heads.
/// `map` is [1, heads, N, N].
inline std::vector<float> attended_by(const std::vector<float>& shares, const Tensor& map,
                                      Range heads) {
  const Index tokens = std::ssize(shares);
  require(map.rank() == 4 && map.shape() == Shape{1, map.dim(1), tokens, tokens} &&
              heads.begin >= 0 && heads.end <= map.dim(1),
          "attention: expected one image's map of ", tokens, " tokens with a head ", heads.end - 1,
          ", not ", map.shape());
  const Tensor weights = map.to(Device::cpu());
  std::vector<float> taken(tokens);
  for (Index row = heads.begin * tokens; row < heads.end * tokens; ++row) {
    const float share = shares[row % tokens] / static_cast<float>(heads.size());
    const float* from = weights.data() + row * tokens;
    for (Index token = 0; token < tokens && share != 0; ++token)
      taken[token] += share * from[token];
  }
  return taken;
}

inline PatchWeights of_patches(const std::vector<float>& tokens, const ViTConfig& config) {
  return {{tokens.begin() + config.prefix_tokens(), tokens.end()}, config.grid()};
}

}  // namespace detail

/// What `get_attention_maps` of one image takes. It grows with the square of the tokens.
inline double attention_map_bytes(const ViTConfig& config) {
  return 4.0 * config.depth * config.num_heads *
         std::pow(static_cast<double>(config.num_tokens()), 2);
}

/// Where the pooled tokens (mostly the class token) look in one block, on average over `heads`.
inline PatchWeights block_attention(const Tensor& map, Range heads, const ViTConfig& config) {
  return detail::of_patches(detail::attended_by(detail::pooled_tokens(config), map, heads), config);
}

/// Abnar and Zuidema's rollout: attention followed back through all blocks, where at each one half
/// goes past it along the residual.
inline PatchWeights attention_rollout(const std::vector<Tensor>& maps, const ViTConfig& config) {
  std::vector<float> shares = detail::pooled_tokens(config);
  for (std::size_t block = maps.size(); block-- > 0;) {
    const std::vector<float> taken =
        detail::attended_by(shares, maps[block], {0, config.num_heads});
    for (std::size_t token = 0; token < shares.size(); ++token)
      shares[token] = (shares[token] + taken[token]) / 2;
  }
  return detail::of_patches(shares, config);
}

/// The image in grey, dimmed where the weights are low and tinted from red to yellow where they
/// are high.
inline Image heat_map(const ImageView& image, const PatchWeights& weights,
                      Filter filter = Filter::bicubic) {
  require(std::ssize(weights.values) == weights.grid.height * weights.grid.width,
          "heat_map: the weights do not fill their grid");
  Image coarse(weights.grid, PixelFormat::grey);
  // A few patches that a model uses as scratch space would outshine all the rest.
  std::vector<float> sorted = weights.values;
  std::sort(sorted.begin(), sorted.end());
  const float span = std::max(sorted[sorted.size() * 98 / 100] - sorted.front(), 1e-20F);
  for (std::size_t i = 0; i < sorted.size(); ++i)
    coarse.bytes()[i] = static_cast<std::uint8_t>(
        std::lround(255 * std::fmin((weights.values[i] - sorted.front()) / span, 1.0F)));
  const Image heats = resize(coarse, image.size(), filter);

  Image tinted(Image(image, PixelFormat::grey), PixelFormat::rgb);
  for (std::size_t i = 0; i < heats.bytes().size(); ++i) {
    const float heat = static_cast<float>(heats.bytes()[i]) / 255;
    const float glow[] = {std::min(1.6F * heat, 1.0F), heat * heat * 0.9F, 0.25F * (1 - heat)};
    const float cover = 0.3F + 0.35F * heat;
    for (int channel = 0; channel < 3; ++channel) {
      std::uint8_t& value = tinted.bytes()[3 * i + channel];
      value = static_cast<std::uint8_t>((1 - cover) * static_cast<float>(value) +
                                        cover * 255 * glow[channel]);
    }
  }
  return tinted;
}

/// A heat map for each head of one block, side by side in a square.
inline Image heat_maps_by_head(const ImageView& image, const Tensor& map, const ViTConfig& config) {
  const auto columns = static_cast<Index>(std::ceil(std::sqrt(config.num_heads)));
  const ImageSize cell(image.height() + 2, image.width() + 2);  // with a black border
  Image sheet({ceil_div(config.num_heads, columns) * cell.height, columns * cell.width});
  for (Index head = 0; head < config.num_heads; ++head) {
    const Image tile = heat_map(image, block_attention(map, {head, head + 1}, config));
    const Index top = head / columns * cell.height + 1;
    const Index left = head % columns * cell.width + 1;
    for (Index y = 0; y < tile.height(); ++y)
      std::copy_n(tile.row(y), tile.row_bytes(), sheet.row(top + y) + 3 * left);
  }
  return sheet;
}

}  // namespace vit
