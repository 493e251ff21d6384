#pragma once

#include "vit/io/json.hpp"
#include "vit/io/json_text.hpp"

namespace vit {

VIT_API std::string json_string(const std::string& content) { return to_text(content); }

}  // namespace vit
