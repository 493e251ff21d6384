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

}  // namespace examples
