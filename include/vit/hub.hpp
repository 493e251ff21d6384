/// Models by their names on the Hugging Face hub. Link `vit::hub`.
#pragma once

#include <string>

#include "vit/hub/find_model.hpp"
#include "vit/vit.hpp"

namespace vit {

/// `VisionTransformer::load` on a folder, or on "owner/name[@revision]" as `find_model` finds it.
/// A PEFT adapter's base model is found in the same way, unless the options give it.
inline VisionTransformer load_model(const std::string& name, LoadOptions options = {}) {
  DownloadObserver silent;
  const Path folder = find_model(name, silent);
  if (options.base_model.empty()) options.base_model = find_base_model(folder, silent);
  return VisionTransformer::load(folder, options);
}

}  // namespace vit
