#pragma once

#include "vit/core/api.hpp"
#include "vit/core/backend.hpp"

namespace vit::cpu {

/// The CPU's ops. They are all that is compiled for a particular instruction set.
VIT_API const Backend& backend();

/// The vector instructions that the ops use, such as "AVX2".
VIT_API const char* instruction_set();

}  // namespace vit::cpu

#ifndef VIT_COMPILED
#include "vit/cpu/backend.impl.hpp"
#endif
