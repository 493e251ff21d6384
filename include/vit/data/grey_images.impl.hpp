#pragma once

#include <algorithm>

#include "vit/data/grey_images.hpp"

namespace vit {
namespace detail {

inline void to_floats(float* __restrict to, const std::uint8_t* __restrict from, Index count) {
  for (Index i = 0; i < count; ++i) to[i] = static_cast<float>(from[i]) * (1.0F / 255);
}

}  // namespace detail

VIT_API void GreyImages::read(Index index, Random& random, std::span<float> sample) const {
  const std::uint8_t* pixels = &stored_->pixels[checked(index) * side_ * side_];
  if (padded_side_ == side_) {
    detail::to_floats(sample.data(), pixels, side_ * side_);
  } else {
    std::fill(sample.begin(), sample.end(), 0.0F);
    float* corner = sample.data() + (padded_side_ - side_) / 2 * (padded_side_ + 1);
    for (Index y = 0; y < side_; ++y)
      detail::to_floats(corner + y * padded_side_, pixels + y * side_, side_);
  }
  if (warp_.active()) warp_.apply(sample.data(), padded_side_, random);
}

}  // namespace vit
