/// The text tower of CLIP or SigLIP, for inference. Link `vit::text`.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "vit/models/model_folder.hpp"
#include "vit/models/vision_transformer.hpp"

namespace vit {

/// Turns texts into embeddings that can be compared with those of the same model's images. Many
/// threads may use one at once.
class TextEncoder {
 public:
  static constexpr std::string_view kDefaultPrompt = "a photo of a {}.";

  /// From the folder of a whole model of transformers', with its tokenizer.
  static TextEncoder load(const Path& folder, const LoadOptions& options = {}) {
    return {ModelFiles(folder), options};
  }
  static TextEncoder from_memory(const FilesInMemory& files, const LoadOptions& options = {}) {
    return {ModelFiles(files), options};
  }

  /// fp32 [texts, feature_dim] on the host, not normalised. A text is UTF-8, and one that is too
  /// long for the model is truncated.
  Tensor embed(const std::vector<std::string>& texts) const;
  Index feature_dim() const;

  /// Makes the image tower a classifier of these labels, each of which stands for the `{}` in
  /// `prompt`. It scores as its family does, and needs no text tower afterwards.
  void set_zero_shot_head(VisionTransformer& model, const std::vector<std::string>& labels,
                          std::string_view prompt = kDefaultPrompt) const;

 private:
  class Tower;

  TextEncoder(const ModelFiles& files, const LoadOptions& options);

  std::shared_ptr<const Tower> tower_;
};

/// `fetch_model_files`, and the tokenizer's files too. A model with no text tower is refused.
void fetch_text_model_files(const std::string& model, FetchFile fetch);

}  // namespace vit
