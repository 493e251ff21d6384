/// Finding images in folders, and reading CIFAR-10's files.
#pragma once

#include <string>
#include <vector>

#include "vit/core/api.hpp"
#include "vit/data/image_dataset.hpp"
#include "vit/data/image_search.hpp"
#include "vit/io/file.hpp"

#ifdef VIT_DEFINE_IO
#include "vit/core/hash.hpp"
#include "vit/data/cifar.hpp"
#include "vit/data/image_layout.hpp"
#include "vit/image/image_file.hpp"
#include "vit/io/json_text.hpp"
#endif

namespace vit {

/// The files at any depth under `folder` that are images by their name or their first bytes, in
/// the order of their paths. Links are followed, to each folder once. A subfolder that cannot be
/// read is noted in `skipped.unreadable`; `folder` itself throws.
VIT_API std::vector<Path> find_images(const Path& folder, Skipped& skipped);

struct ImageSetOptions {
  double validation_share = 0.2;  ///< of each class, where the data has no split; 0 keeps it whole
  /// Decodes every image once, so that a damaged one is left out and cannot end a run.
  bool verify = true;
  PixelFormat format = PixelFormat::rgb;
  /// Takes every folder for a class, whatever its name and its subfolders suggest.
  bool folders_are_classes = false;
  /// Held-out duplicates of training images are dropped. If that would cost a class more than half
  /// of its validation images, this holds out each image together with its duplicates instead.
  bool group_duplicates = true;
  /// Lets an `ImageDataset` decode a large JPEG only as finely as its transform needs.
  bool reduce_jpegs = true;
  /// What a table's cells are. Without it, they must leave no doubt.
  std::optional<TaskKind> task{};
};

struct ImageSet {
  LabelledImages train{};
  LabelledImages validation{};  ///< with the labels of `train`

  Path validation_source{};
  bool is_cifar = false;
  Skipped skipped{};
  TaskKind task = TaskKind::classification;
  std::string validation_split{};  ///< of a table to score, if that is not all its rows
};

/// Reads a folder a class, in the order of their names: under `train/` and `val/` (or `valid/`,
/// `validation/`), under `train/` alone, or in `folder` itself. Or reads CIFAR-10's training
/// batches. Throws if the folders might be splits and not classes. No image is on both sides.
VIT_API ImageSet load_image_set(const Path& folder, const ImageSetOptions& options = {});

/// The images to score a model on: the classes in `val/`, or else in `test/`, or in `train/`, or
/// in `folder` itself; or CIFAR-10's test batch. They are the result's `validation`. Duplicates of
/// the training images beside them are left out.
VIT_API ImageSet load_images_to_score(const Path& folder, const ImageSetOptions& options = {});

#ifdef VIT_DEFINE_IO
namespace detail {

struct ItemOrError {
  LabelledImages::Item item{};  // with no name yet
  std::string error{};
};

/// Reads each file once, to hash it and perhaps to decode it.
inline std::vector<ItemOrError> try_items(const std::vector<Path>& files,
                                          const ImageSetOptions& options) {
  std::vector<ItemOrError> all(files.size());
  parallel_each(std::ssize(files), [&](Index i) {
    try {
      const std::string bytes = read_file(files[i], kMostImageFileBytes);
      const auto smallest = [](ImageSize /*whole*/) { return ImageSize(1); };
      if (options.verify) decode_reduced(bytes, smallest, PixelFormat::rgb, text(files[i]));
      const ImageFileLoader load{files[i].native(), options.format};
      all[i].item = {"", 0, load, hash_bytes(bytes)};
      if (!options.reduce_jpegs) all[i].item.load = [load] { return load(); };
    } catch (const Error& error) {
      all[i].error = error.what();
    }
  });
  return all;
}

/// Those of `try_items` that can be used, named by their paths in `tree`.
inline std::vector<LabelledImages::Item> read_items(const std::vector<Path>& files,
                                                    const Path& tree,
                                                    const ImageSetOptions& options,
                                                    Skipped& skipped) {
  std::vector<ItemOrError> all = try_items(files, options);
  std::vector<LabelledImages::Item> items;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (all[i].error.empty()) {
      items.emplace_back(std::move(all[i].item)).name = utf8(files[i].lexically_relative(tree));
    } else {
      skipped.unreadable.push_back(std::move(all[i].error));
    }
  }
  return items;
}

inline LabelledImages read_classes(const ClassTree& tree, const ImageSetOptions& options,
                                   Skipped& skipped) {
  LabelledImages images;
  for (const Path& path : visible_entries(tree.folder, skipped)) {
    if (path == tree.except) continue;
    if (!is_folder(path)) {
      is_image_file(path) ? skipped.unreadable.push_back(text(path, " is in no class's folder"))
                          : skip_entry(path, skipped);
      continue;
    }
    auto items = read_items(images_under(path, skipped), tree.folder, options, skipped);
    if (items.empty()) {
      ++skipped.other;
      skipped.folders.push_back(text(path, " has no usable image, so it is no class"));
      continue;
    }
    for (LabelledImages::Item& item : items) {
      item.label = static_cast<std::int32_t>(images.class_names.size());
      images.items.push_back(std::move(item));
    }
    const std::string& name = images.class_names.emplace_back(utf8(path.filename()));
    require(json_string(name).find("\xef\xbf\xbd") == std::string::npos, path,
            " cannot name a class: its name is not UTF-8");
  }
  require(images.size() > 0, tree.folder,
          " has no folders of readable images; it needs one for each class",
          skipped.unreadable.empty() ? "" : " (" + skipped.unreadable.front() + ")");
  return images;
}

/// Leaves out the validation images that are among `training` too.
inline void drop_duplicates(ImageSet& set, const std::vector<LabelledImages::Item>& training) {
  std::map<std::optional<std::uint64_t>, const std::string*> names;
  for (const LabelledImages::Item& item : training) names.emplace(item.content_hash, &item.name);
  std::erase_if(set.validation.items, [&](const LabelledImages::Item& item) {
    const auto copy = names.find(item.content_hash);
    if (copy == names.end()) return false;
    set.skipped.duplicates.push_back(
        text(item.name, " is a duplicate of the training image ", *copy->second));
    return true;
  });
}

/// Splits by names if it can, so that the training set does not depend on which images are
/// duplicates. Checkpoints and `--eval-only` rely on getting the same one again.
inline void hold_out(ImageSet& set, const ImageSetOptions& options) {
  LabelledImages all = set.train;
  set.validation = set.train.split_off(options.validation_share, false);
  std::vector<Index> kept_minus_dropped(all.class_names.size());
  for (const LabelledImages::Item& item : set.validation.items) --kept_minus_dropped[item.label];
  drop_duplicates(set, set.train.items);
  for (const LabelledImages::Item& item : set.validation.items) kept_minus_dropped[item.label] += 2;
  if (!options.group_duplicates || std::ranges::min(kept_minus_dropped) >= 0) return;

  set.skipped.folders.push_back(
      text("the split by file names, which would hold out ", set.skipped.duplicates.size(),
           " duplicates of training images; duplicates stay on one side instead"));
  set.skipped.duplicates.clear();
  set.train = all;
  set.validation = set.train.split_off(options.validation_share);
  // If every image is in several classes, knowing the training set cannot raise the score.
  std::map<std::optional<std::uint64_t>, std::set<std::int32_t>> classes;
  for (const LabelledImages::Item& item : all.items) classes[item.content_hash].insert(item.label);
  if (std::ranges::all_of(classes, [](const auto& image) { return image.second.size() > 1; }))
    set.validation = set.train.split_off(options.validation_share, false);
}

inline void expect_validation_share(double share) {
  require(share >= 0 && share < 1, "the validation share must be from 0 to below 1, not ", share);
}

/// Leaves no image on both sides. `own_split` names the data's own validation images, if it has
/// any.
inline void separate_validation(ImageSet& set, const ImageSetOptions& options,
                                const char* own_split) {
  if (own_split != nullptr) drop_duplicates(set, set.train.items);
  if (own_split == nullptr && options.validation_share != 0) hold_out(set, options);

  if (set.validation.size() > 0 || options.validation_share == 0) return;
  require(
      set.skipped.duplicates.empty(), "nothing is left to validate on: each validation image of ",
      set.validation_source, " is a duplicate of a training image",
      own_split ? text("; remove ", own_split, " to hold out a share of the training images") : "");
  require(
      set.task != TaskKind::classification || set.train.size() == std::ssize(set.train.class_names),
      "nothing is left to validate on: without the duplicates, no class in ", set.validation_source,
      " has two images");
}

/// The images beside the split `scored` that a model may have been trained on: those in train/, or
/// else in all folders that are not held out. They can be many, so it reads only the files that
/// have the size of a scored one.
inline std::vector<LabelledImages::Item> possible_duplicates(const Path& parent,
                                                             const Path& scored) {
  const auto size_of = [](const Path& file) {
    std::error_code unreadable;
    return std::filesystem::file_size(file, unreadable);
  };
  Skipped ignored;
  std::set<std::uintmax_t> sizes;
  for (const Path& file : images_under(scored, ignored)) sizes.insert(size_of(file));
  const std::optional<Path> train = find_split(parent, kTrainingNames);
  std::vector<Path> files;
  for (const Path& folder : train ? std::vector{*train} : subfolders_of(parent)) {
    if (folder == scored || kTestNames.contains(lower_name(folder))) continue;
    for (Path& file : images_under(folder, ignored)) {
      if (sizes.contains(size_of(file))) files.push_back(std::move(file));
    }
  }
  return read_items(files, parent, {.verify = false}, ignored);
}

inline LabelledImages read_cifar_training(const Path& folder) {
  std::vector<Path> batches;
  for (int i = 1; i <= 5; ++i) batches.push_back(folder / text("data_batch_", i, ".bin"));
  return read_cifar(batches);
}

}  // namespace detail

VIT_API std::vector<Path> find_images(const Path& folder, Skipped& skipped) {
  std::vector<Path> found;
  std::set<Path> seen;
  detail::collect_images(folder, seen, found, skipped);
  return found;
}

VIT_API ImageSet load_image_set(const Path& folder, const ImageSetOptions& options) {
  using namespace detail;
  expect_validation_share(options.validation_share);
  ImageSet set;
  std::optional<Path> validation;
  if (const std::optional<Path> cifar = find_cifar(folder)) {
    set = {.train = read_cifar_training(*cifar), .validation_source = *cifar, .is_cifar = true};
  } else {
    if (!options.folders_are_classes) validation = find_split(folder, kValidationNames);
    const ClassTree tree = options.folders_are_classes
                               ? ClassTree{folder}
                               : find_training(folder, validation, set.skipped);
    set.train = read_classes(tree, options, set.skipped);
    set.validation_source = validation ? unwrapped(*validation) : tree.folder;
    if (set.train.class_names.size() == 1 && !options.folders_are_classes) {
      const Outline only(tree.folder / path_of(set.train.class_names[0]));
      require(!only.could_hold_classes(), tree.folder, " has only one folder of images; if ",
              some_of(only.subfolders), " are the classes or the splits, give ", only.inner,
              " as the data");
    }
    if (validation) {
      set.validation = read_classes({set.validation_source}, options, set.skipped)
                           .relabelled(set.train.class_names,
                                       text("the classes of ", tree.folder, "; to do without ",
                                            *validation, ", give the former as the data"));
    }
  }
  separate_validation(set, options, validation ? "that folder" : nullptr);
  return set;
}

VIT_API ImageSet load_images_to_score(const Path& folder, const ImageSetOptions& options) {
  using namespace detail;
  ImageSet set;
  if (const std::optional<Path> cifar = find_cifar(folder)) {
    const Path test = *cifar / "test_batch.bin";
    set = {read_cifar_training(*cifar), read_cifar({test}), test, true};
    drop_duplicates(set, set.train.items);
  } else {
    std::optional<Path> split;
    ClassTree tree{folder};
    if (!options.folders_are_classes) {
      split = find_split(folder, kValidationNames);
      if (!split) split = find_split(folder, kTestNames);
      tree = split ? ClassTree{unwrapped(*split)} : find_training(folder, {}, set.skipped);
    }
    set.validation_source = tree.folder;
    set.validation = read_classes(tree, options, set.skipped);
    if (split) drop_duplicates(set, possible_duplicates(folder, *split));
  }
  require(set.validation.size() > 0, "nothing is left to score: each image of ",
          set.validation_source, " is a duplicate of a training image",
          set.is_cifar ? "" : "; give that folder as the data to score them all the same");
  return set;
}

#endif

}  // namespace vit
