/// Where the patches are: the position table at another input size, and RoPE's angles.
#pragma once

#include <cmath>
#include <numbers>

#include "vit/core/op_types.hpp"
#include "vit/image/image.hpp"
#include "vit/image/resampling.hpp"
#include "vit/models/config.hpp"

namespace vit {

/// The bicubic filter of a model's home library, with which it was evaluated at other sizes.
enum class PositionFilter : std::uint8_t {
  antialiased,  ///< timm, and DINOv2 with registers
  plain,        ///< the rest of transformers
};
constexpr std::array<std::string_view, 2> names_of(PositionFilter /*type*/) {
  return {"antialiased", "plain"};
}

struct PositionTable {
  Tensor values{};  ///< [1, prefix + patches, D], on the host
  ImageSize grid{};

  /// The rows of the tokens before the patches stay as they are.
  Tensor resampled(ImageSize to, PositionFilter filter) const {
    if (to == grid) return values.clone();
    const Index width = values.dim(2);
    const Index prefix = values.dim(1) - grid.height * grid.width;
    const auto taps = [filter](Index inputs, Index outputs) {
      return filter == PositionFilter::plain ? Taps::plain_bicubic(inputs, outputs)
                                             : Taps(inputs, outputs, {0, outputs}, Filter::bicubic);
    };

    Tensor result = Tensor::zeros({1, prefix + to.height * to.width, width});
    std::copy_n(values.data(), prefix * width, result.data());
    const Taps down = taps(grid.height, to.height);
    const Taps across = taps(grid.width, to.width);
    const Tensor row = Tensor::empty({grid.width, width});
    for (Index y = 0; y < to.height; ++y) {
      row.zero();
      mix(down, y, values.data() + prefix * width, row.data(), grid.width * width);
      for (Index x = 0; x < to.width; ++x)
        mix(across, x, row.data(), result.data() + (prefix + y * to.width + x) * width, width);
    }
    return result;
  }

 private:
  /// Adds to `to` the weighted lines, of `length` floats, that make this output.
  static void mix(const Taps& taps, Index output, const float* from, float* to, Index length) {
    const Taps::Run& run = taps.runs()[output];
    for (Index tap = 0; tap < run.count; ++tap) {
      const auto weight = static_cast<float>(taps.weights()[run.offset + tap]);
      const float* line = from + (run.first + tap) * length;
      for (Index i = 0; i < length; ++i) to[i] += weight * line[i];
    }
  }
};

/// A patch's row gives the first half of a head's angles, and its column the second half.
inline Rope rope_of(const ViTConfig& config) {
  if (config.rope == RopeKind::none) return {};
  const auto coordinate = [&](Index index, Index count) {
    const auto at = static_cast<double>(index);
    const auto of = static_cast<double>(count);
    if (config.rope == RopeKind::dinov3) return 2 * std::numbers::pi * ((2 * at + 1) / of - 1);
    return config.rope_grid != 0 ? at / of * config.rope_grid : at;
  };
  const ImageSize grid = config.grid();
  const Index pairs = config.embed_dim / config.num_heads / 2;
  const Index bands = pairs / 2;
  const Tensor table = Tensor::empty({config.num_patches(), 2 * pairs});
  for (Index pair = 0; pair < pairs; ++pair) {
    const double frequency = std::pow(
        config.rope_theta, -static_cast<double>(pair % bands) / static_cast<double>(bands));
    for (Index patch = 0; patch < table.dim(0); ++patch) {
      const double angle = frequency * (pair < bands ? coordinate(patch / grid.width, grid.height)
                                                     : coordinate(patch % grid.width, grid.width));
      float* row = table.data() + patch * 2 * pairs;
      row[pair] = static_cast<float>(std::cos(angle));
      row[pairs + pair] = static_cast<float>(std::sin(angle));
    }
  }
  return {table, config.prefix_tokens(), config.rope == RopeKind::eva};
}

}  // namespace vit
