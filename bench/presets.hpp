#pragma once

#include <map>
#include <string>

#include <vit/vit.hpp>

namespace bench {

/// By the names that `--model` takes. Each is a function of the patch size.
inline const std::map<std::string, vit::ViTConfig (*)(int)> kPresets{
    {"tiny", vit::ViTConfig::tiny},
    {"small", vit::ViTConfig::small},
    {"base", vit::ViTConfig::base},
    {"large", vit::ViTConfig::large}};

}  // namespace bench
