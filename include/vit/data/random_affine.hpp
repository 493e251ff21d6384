#pragma once

#include "vit/core/random.hpp"

namespace vit {

/// A small random rotation, zoom and shift about an image's centre, and a smooth bend. Each is
/// uniform within ± its limit.
struct RandomAffine {
  float degrees = 0;
  float zoom = 0;   ///< as a share of the size
  float shift = 0;  ///< in pixels
  float bend = 0;   ///< in pixels, at each point of a 4 by 4 grid: what an unsteady hand does

  bool active() const { return degrees != 0 || zoom != 0 || shift != 0 || bend != 0; }
  bool operator==(const RandomAffine&) const = default;

  /// Warps a grey square of `side` pixels in place. Sampling is bilinear, and outside is black.
  VIT_API void apply(float* image, Index side, Random& random) const;
};

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/data/random_affine.impl.hpp"
#endif
