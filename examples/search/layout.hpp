/// A perceptual hash, which tells a copy from another photo of the same subject. Embeddings do not:
/// two photos of strawberries can be closer than a photo and its half-size copy.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>

#include <vit/core/tensor.hpp>

namespace examples {

/// An image's brightness on a grid of 8 by 8, less its mean, scaled to a length of 127.
struct Layout {
  static constexpr vit::Index kSide = 8;

  std::array<std::int8_t, kSide * kSide> cells{};

  /// From a model's input, [1, C, H, W].
  static Layout of(const vit::Tensor& input) {
    const vit::Index height = input.dim(2);
    const vit::Index width = input.dim(3);
    const auto band = [](vit::Index pixels, vit::Index number) {
      const vit::Range own = vit::Range{0, pixels}.piece(number, kSide);
      return vit::Range{own.begin, std::max(own.end, own.begin + 1)};
    };
    std::array<double, kSide * kSide> means{};
    for (vit::Index cell = 0; cell < kSide * kSide; ++cell) {
      const vit::Range rows = band(height, cell / kSide);
      const vit::Range columns = band(width, cell % kSide);
      for (vit::Index channel = 0; channel < input.dim(1); ++channel) {
        const float* plane = input.data() + channel * height * width;
        for (vit::Index y = rows.begin; y < rows.end; ++y)
          means[cell] +=
              std::reduce(plane + y * width + columns.begin, plane + y * width + columns.end);
      }
      means[cell] /= static_cast<double>(input.dim(1) * rows.size() * columns.size());
    }
    const double mean = std::reduce(means.begin(), means.end()) / means.size();
    double squares = 0.1;  // so that the noise in a blank image is not scaled up
    for (const double value : means) squares += (value - mean) * (value - mean);
    Layout layout;
    for (std::size_t i = 0; i < means.size(); ++i)
      layout.cells[i] =
          static_cast<std::int8_t>(std::lround(127 * (means[i] - mean) / std::sqrt(squares)));
    return layout;
  }

  /// True if the two correlate by about 0.98 or more.
  bool matches(const Layout& other) const {
    int squares = 0;
    for (std::size_t i = 0; i < cells.size(); ++i)
      squares += (cells[i] - other.cells[i]) * (cells[i] - other.cells[i]);
    return squares <= 2 * (1 - 0.98) * 127 * 127;
  }
};

}  // namespace examples
