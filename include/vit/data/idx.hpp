#pragma once

#include <cstdint>
#include <vector>

#include "vit/core/api.hpp"
#include "vit/core/file.hpp"
#include "vit/core/shape.hpp"

namespace vit {

struct ByteArray {
  Shape shape;
  std::vector<std::uint8_t> bytes;
};

/// Reads an IDX file of unsigned bytes, MNIST's format, whether it is gzipped or not.
VIT_API ByteArray read_idx(const Path& path);

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/data/idx.impl.hpp"
#endif
