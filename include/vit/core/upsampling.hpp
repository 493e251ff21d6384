/// The geometry of `upsample_tokens`, which the back ends share.
#pragma once

#include "vit/core/shape.hpp"

namespace vit {

/// One axis of a bilinear resize, as PyTorch's `interpolate` has it with `align_corners=False`.
struct BilinearAxis {
  Index inputs = 1;
  Index outputs = 1;

  /// An output is (1 - share) · input[first] + share · input[second].
  struct Tap {
    Index first;
    Index second;
    float share;

    constexpr float weight_of(Index input) const {
      return (input == first ? 1 - share : 0) + (input == second ? share : 0);
    }
  };

  constexpr Tap tap(Index output) const {
    // The output's centre among the inputs' centres, as an exact fraction.
    const Index unit = 2 * outputs;
    const Index centre = (2 * output + 1) * inputs - outputs;
    if (centre < 0) return {0, 0, 0};
    const Index first = centre / unit;
    if (first == inputs - 1) return {first, first, 0};
    return {first, first + 1, static_cast<float>(centre % unit) / static_cast<float>(unit)};
  }

  /// No output outside [first_reader, end_of_readers) reads this input.
  constexpr Index first_reader(Index input) const {
    return input == 0 ? 0 : (2 * input - 1) * outputs / (2 * inputs);
  }
  constexpr Index end_of_readers(Index input) const {
    return input + 1 == inputs ? outputs : ceil_div((2 * input + 3) * outputs, 2 * inputs);
  }
};

struct Upsampling {
  Index prefix = 0;  ///< the tokens before the patches, which are left out
  BilinearAxis down{};
  BilinearAxis across{};

  constexpr Index tokens() const { return prefix + down.inputs * across.inputs; }
  constexpr Index pixels() const { return down.outputs * across.outputs; }
  constexpr Index token(Index row, Index column) const {
    return prefix + row * across.inputs + column;
  }
};

}  // namespace vit
