#pragma once

#include <string>

#include "vit/hub/download_observer.hpp"
#include "vit/models/model_folder.hpp"

namespace vit {

/// The folder of a model: `name` itself if that is one, or else that of "owner/name" or
/// "owner/name@revision" in the Hugging Face cache, which is brought up to date first. `name` is
/// UTF-8. It prints nothing, and threads and processes may ask for the same model at once.
Path find_model(const std::string& name);

/// The same, with an observer that sees the progress and may cancel. `files` says which files
/// are needed: `fetch_text_model_files` adds the tokenizer's.
Path find_model(const std::string& name, DownloadObserver& observer,
                FetchFiles files = fetch_model_files);

/// If `folder` holds a PEFT adapter, the folder of its base model, as `find_model` finds that. Else
/// an empty path. Either is what `LoadOptions::base_model` takes.
Path find_base_model(const Path& folder, DownloadObserver& observer);

}  // namespace vit
