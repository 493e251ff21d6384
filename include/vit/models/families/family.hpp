#pragma once

#include "vit/models/image_model.hpp"
#include "vit/models/stored_weights.hpp"

namespace vit::detail {

/// Checkpoints that share a config format and tensor names. model_folder.hpp lists the families.
struct Family {
  virtual ~Family() = default;

  /// Reads `config.json`, and refuses any setting that vit cannot run.
  virtual ModelDescription read_config(const JsonValue& document) const = 0;

  /// The name here of a stored tensor, or an empty one to leave it out. It may be one of the parts
  /// that `parts_of` lists, such as "attn.q".
  virtual std::string tensor_name(std::string name, const ViTConfig& config) const = 0;

  /// Adds what only the tensors or other files tell.
  virtual void complete(ModelDescription& /*model*/, const ModelFiles& /*files*/,
                        StoredWeights& /*weights*/) const {}

  /// Asks for the files that `complete` would read.
  virtual void fetch_other_files(FetchFile /*fetch*/) const {}
};

/// Parts of a tensor's name, the old and then the new, to be replaced in this order.
using Renames = std::initializer_list<std::pair<std::string_view, std::string_view>>;

inline std::string renamed(std::string name, Renames renames) {
  for (const auto& [theirs, ours] : renames) {
    if (const std::size_t at = name.find(theirs); at != std::string::npos)
      name.replace(at, theirs.size(), ours);
  }
  return name;
}

/// A size that is a number, or a list of the height and the width.
inline ImageSize read_size(const JsonValue& size) {
  if (!size.json().is_array()) return size.as<int>();
  const std::vector<int> sides = size.as_list<int>();
  size.expect(sides.size() == 2, "a number, or a height and a width");
  return {sides[0], sides[1]};
}

inline int read_patch_size(const JsonValue& size) {
  const ImageSize patch = read_size(size);
  size.expect(patch.height == patch.width && patch.height > 0, "a square");
  return static_cast<int>(patch.height);
}

/// A list of names, or an object from each class's number to its name.
inline std::vector<std::string> read_labels(const JsonValue& names) {
  if (names.json().is_array()) return names.as_list<std::string>();
  std::vector<std::string> labels(names.keys().size());
  for (std::size_t label = 0; label < labels.size(); ++label)
    labels[label] = names[std::to_string(label)].as<std::string>();
  return labels;
}

}  // namespace vit::detail
