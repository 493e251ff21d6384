#pragma once

#include "download.hpp"
#include "settings.hpp"
#include "vit/models/model_files.hpp"

namespace vit::hub {

/// The folder in the cache that holds the model's revision, brought up to date first. If the hub
/// cannot be asked, it is the cached one, and the observer is told.
Path hub_model(const HubName& name, const HubSettings& settings, DownloadObserver& observer,
               FetchFiles files);

}  // namespace vit::hub
