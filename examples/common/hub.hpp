#pragma once

#include <string>

#include <vit/core/file.hpp>

namespace examples {

/// The folder of a model: `name` itself if that is one, or else that of the model "owner/name" in
/// the Hugging Face cache, to which any missing file is downloaded first.
vit::Path find_model(const std::string& name);

}  // namespace examples
