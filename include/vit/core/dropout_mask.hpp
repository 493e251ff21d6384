#pragma once

#include <cstdint>

#include "vit/core/random.hpp"

namespace vit {

/// Dropout for one sample: each element is multiplied by 0 or by `scale`.
struct SampleMask {
  RandomKey key;
  std::uint32_t threshold;
  float scale;

  constexpr float factor(std::uint32_t element) const {
    return key.word(element) >= threshold ? scale : 0.0F;
  }
};

/// The recipe for a dropout mask. Ops compute it where they need it, and nothing stores it.
struct DropoutMask {
  float rate = 0;          ///< the chance of dropping an element
  float path_rate = 0;     ///< the chance of dropping a whole sample (stochastic depth)
  RandomKey key{};         ///< of this update
  Index first_sample = 0;  ///< where the tensor's first sample stands in the whole batch
  std::uint64_t site = 0;  ///< which of the model's dropouts this is
  /// If set, a GPU's kernels read the key from here, so that a graph can replay with a new one.
  const RandomKey* key_on_device = nullptr;

  constexpr bool active() const { return rate > 0 || path_rate > 0; }

  constexpr SampleMask of_sample(Index sample) const {
    const RandomKey own = key[site][first_sample + sample];
    const bool path_kept = own[0].word(0) >= threshold(path_rate);
    return {own[1], threshold(rate), path_kept ? 1 / ((1 - rate) * (1 - path_rate)) : 0.0F};
  }

 private:
  static constexpr std::uint32_t threshold(float chance) {
    return static_cast<std::uint32_t>(chance * 0x1p32F);
  }
};

}  // namespace vit
