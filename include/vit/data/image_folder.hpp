/// Finding pictures in folders, and reading CIFAR-10's files.
#pragma once

#include <string>
#include <vector>

#include "vit/core/api.hpp"
#include "vit/core/file.hpp"
#include "vit/data/image_dataset.hpp"

namespace vit {

/// What a search through folders left out.
struct Skipped {
  Index hidden = 0;                       ///< files and folders
  Index other = 0;                        ///< files that are no pictures, and folders with none
  std::vector<std::string> unreadable{};  ///< why, for each picture that cannot be decoded
  std::vector<std::string> folders{};     ///< why, for each folder that could be a class or a split
};

/// The files at any depth under `folder` that are pictures by their name or their first bytes, in
/// the order of their paths. Links are followed, to each folder once.
VIT_API std::vector<Path> find_pictures(const Path& folder, Skipped& skipped);

struct ImageSetOptions {
  double validation_share = 0.2;  ///< of each class, where the data has no split; 0 keeps it whole
  /// Decodes every picture once, so that a damaged one is left out and cannot end a run.
  bool verify = true;
  PixelFormat format = PixelFormat::rgb;
};

struct ImageSet {
  LabelledImages train{};
  LabelledImages validation{};  ///< with the labels of `train`

  Path validation_source{};
  bool is_cifar = false;
  Skipped skipped{};
};

/// Reads a folder a class, in the order of their names: under `train/` and `val/` (or `valid/`,
/// `validation/`), under `train/` alone, or in `folder` itself. Or reads CIFAR-10's binary version.
VIT_API ImageSet load_image_set(const Path& folder, const ImageSetOptions& options = {});

/// The pictures to score a model on: the classes in `val/`, or else in `test/`, or in `train/`, or
/// in `folder` itself. They are the result's `validation`.
VIT_API ImageSet load_images_to_score(const Path& folder, const ImageSetOptions& options = {});

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/data/image_folder.impl.hpp"
#endif
