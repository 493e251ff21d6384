/// Which model made an index's embeddings.
#pragma once

#include <string>

#include <vit/io/file.hpp>

namespace examples {

struct ModelIdentity {
  std::string name;  ///< for messages alone
  /// Hashes, of a sample of every tensor and of the JSON files' settings. Indexes store them, so
  /// how they are computed must never change.
  std::string weights;
  std::string settings;

  /// Of the model in a folder. It reads a few megabytes at most, and loads nothing.
  static ModelIdentity of(std::string name, const vit::Path& folder);

  void save(const vit::Path& file) const;

  /// Throws unless `save` wrote this file for a model with the same weights and settings.
  void expect_saved_in(const vit::Path& file) const;
};

}  // namespace examples
