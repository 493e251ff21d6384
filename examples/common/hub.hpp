#pragma once

#include <string>

#include <vit/hub.hpp>

#include "download_bar.hpp"

namespace examples {

/// `vit::find_model`, with progress on stderr and Ctrl-C to cancel.
inline vit::Path find_model(const std::string& name,
                            vit::FetchFiles files = vit::fetch_model_files) {
  if (std::filesystem::is_directory(vit::path_of(name))) return vit::path_of(name);
  DownloadBar bar;  // which takes over the signals
  return vit::find_model(name, bar, files);
}

/// `vit::find_base_model`, in the same way.
inline vit::Path find_base_model(const vit::Path& folder) {
  if (!vit::base_model_name(folder)) return {};
  DownloadBar bar;
  return vit::find_base_model(folder, bar);
}

}  // namespace examples
