#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "vit/core/api.hpp"

namespace vit {

/// The bytes of a PNG file, from rows of red, green and blue bytes.
VIT_API std::string encode_png(std::span<const std::uint8_t> rgb, int width, int height);

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/io/png.impl.hpp"
#endif
