#pragma once

#include <optional>
#include <string>

#include "vit/core/api.hpp"
#include "vit/core/file.hpp"
#include "vit/core/function_ref.hpp"

namespace vit {

/// Asks for each file that `VisionTransformer::load` would read, as a downloader needs to: `fetch`
/// gives a file's path, or nothing if the model has none of that name. A model that is not
/// supported is refused before its weights are asked for. `model` names it in errors.
VIT_API void fetch_model_files(const std::string& model,
                               FunctionRef<std::optional<Path>(const std::string&)> fetch);

/// Throws unless `file` is whole JSON or safetensors, as the `name` that was asked for says.
VIT_API void expect_whole_model_file(const Path& file, const std::string& name);

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/models/model_folder.impl.hpp"
#endif
