/// Text for CLIP and SigLIP: zero-shot labels and search. Link `vit::text`.
#pragma once

#include <string>

#include "vit/hub/find_model.hpp"
#include "vit/text/text_encoder.hpp"
#include "vit/text/tokenizer.hpp"
#include "vit/vit.hpp"

namespace vit {

/// `TextEncoder::load` on a folder or a hub name. This call needs `vit::hub` too.
inline TextEncoder load_text_encoder(const std::string& name, const LoadOptions& options = {}) {
  DownloadObserver silent;
  return TextEncoder::load(find_model(name, silent, fetch_text_model_files), options);
}

}  // namespace vit
