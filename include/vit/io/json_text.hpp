#pragma once

#include <string>

#include "vit/core/api.hpp"

namespace vit {

/// Any text as a JSON string, with its quotes. Bytes that are not UTF-8 become U+FFFD.
VIT_API std::string json_string(const std::string& content);

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/io/json_text.impl.hpp"
#endif
