#pragma once

#include <cstdint>

#include "vit/core/api.hpp"
#include "vit/data/grey_images.hpp"

namespace vit {

struct Mnist {
  /// Which set it is, known by its training labels.
  enum class Kind : std::uint8_t { digits, digits_sample, fashion, other };

  GreyImages train;
  GreyImages test;
  Kind kind;
};

/// Reads MNIST, Fashion-MNIST or a set in their format: the four IDX files, gzipped or not, named
/// with `-idx3-` or `.idx3-`, in the folder itself or under torchvision's `MNIST/raw`.
VIT_API Mnist load_mnist(const Path& folder);

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/data/mnist.impl.hpp"
#endif
