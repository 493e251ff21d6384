#pragma once

#include <cstdint>

#include "vit/core/api.hpp"
#include "vit/core/backend.hpp"

namespace vit::cpu {

/// The CPU's ops. They and the loops over pixels are compiled for a particular instruction set.
VIT_API const Backend& backend();

/// The x86 extension that the ops need. It is data, so that a CPU too old to run them can read it.
enum class X86Extension : std::uint8_t { none, avx2, avx512 };
extern const X86Extension kRequiredExtension;

/// Why products cannot be had, or be faster, in this precision. Empty if they can.
VIT_API std::string obstacle_to(DType precision);

/// The vector instructions that the ops use, such as "AVX2".
VIT_API const char* instruction_set();

}  // namespace vit::cpu

#ifndef VIT_COMPILED
#include "vit/cpu/backend.impl.hpp"
#endif
