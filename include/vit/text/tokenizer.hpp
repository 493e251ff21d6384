/// Text to token ids, as transformers gives them. Link `vit::text`.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "vit/core/function_ref.hpp"
#include "vit/core/shape.hpp"
#include "vit/models/model_files.hpp"

namespace vit {

/// The tokenizer of CLIP, SigLIP or SigLIP 2. Many threads may use one at once.
class Tokenizer {
 public:
  /// No more of a text than this is tokenized.
  static constexpr std::size_t kMostTextBytes = std::size_t{32} << 10;

  /// From a transformers folder, which is not needed afterwards.
  explicit Tokenizer(const ModelFiles& files);

  /// The ids of UTF-8 text, with the special tokens, truncated to `max_tokens` and not padded. A
  /// text over `kMostTextBytes` is refused if that much of it does not fill `max_tokens`.
  std::vector<int> encode(std::string_view text, Index max_tokens) const;

  /// Padding goes on the right.
  int pad_id() const;

 private:
  struct Pipeline;
  std::shared_ptr<const Pipeline> pipeline_;
};

/// Calls `fetch` with the name of each file that `Tokenizer` would read. `fetch` gives the file's
/// path, or nothing if the model has no such file. Throws if the tokenizer is not supported.
void fetch_tokenizer_files(FunctionRef<std::optional<Path>(const std::string&)> fetch);

}  // namespace vit
