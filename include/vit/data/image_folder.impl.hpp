#pragma once

#include <algorithm>
#include <cctype>
#include <set>

#include "vit/data/cifar.hpp"
#include "vit/data/image_folder.hpp"
#include "vit/io/image_file.hpp"

namespace vit {
namespace detail {

inline std::string lower_case(std::string word) {
  for (char& letter : word)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return word;
}

inline bool is_folder(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

/// What is in a folder and not hidden, sorted.
inline std::vector<Path> visible_entries(const Path& folder, Skipped& skipped) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(folder, error);
  if (error) fail("cannot read the folder ", folder, ": ", error.message());
  std::vector<Path> paths;
  for (const auto& entry : entries) {
    const std::string name = utf8(entry.path().filename());
    if (name.starts_with('.') || name == "__MACOSX") {
      ++skipped.hidden;
    } else {
      paths.push_back(entry.path());
    }
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

/// Kinds that cannot be decoded count too, so that they are reported and not passed over.
inline bool is_picture_file(const Path& path) {
  static const std::set<std::string> extensions{".jpg",  ".jpeg", ".jpe",  ".jfif", ".png",  ".bmp",
                                                ".gif",  ".webp", ".heic", ".heif", ".avif", ".tif",
                                                ".tiff", ".jxl",  ".ppm",  ".pgm"};
  if (extensions.contains(lower_case(utf8(path.extension())))) return true;
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  const os::File file = os::open(path, "rb");
  std::string start(16, '\0');
  return file != nullptr && std::fread(start.data(), 1, start.size(), file.get()) > 0 &&
         starts_like_an_image(start) && !start.starts_with("BM");  // two letters prove too little
}

/// `above` has the folders on the way here: a link to one of them would be a loop.
inline void collect_pictures(const Path& folder, std::set<Path> above, std::vector<Path>& found,
                             Skipped& skipped) {
  std::error_code told_below;
  if (!above.insert(std::filesystem::canonical(folder, told_below)).second) return;
  for (const Path& path : visible_entries(folder, skipped)) {
    if (is_folder(path)) {
      collect_pictures(path, above, found, skipped);
    } else if (is_picture_file(path)) {
      found.push_back(path);
    } else {
      ++skipped.other;
    }
  }
}

inline void drop_unreadable(std::vector<Path>& files, Skipped& skipped) {
  std::vector<std::string> errors(files.size());
  parallel_each(std::ssize(files), [&](Index i) {
    try {
      load_image(files[i]);
    } catch (const Error& error) {
      errors[i] = error.what();
    }
  });
  std::vector<Path> all = std::exchange(files, {});
  for (std::size_t i = 0; i < all.size(); ++i) {
    errors[i].empty() ? files.push_back(std::move(all[i]))
                      : skipped.unreadable.push_back(errors[i]);
  }
}

inline LabelledImages read_classes(const Path& tree, const ImageSetOptions& options,
                                   Skipped& skipped) {
  LabelledImages images;
  for (const Path& folder : visible_entries(tree, skipped)) {
    if (!is_folder(folder) && is_picture_file(folder)) {
      skipped.unreadable.push_back(text(folder, " is in no class's folder"));
      continue;
    }
    std::vector<Path> files;
    if (is_folder(folder))
      collect_pictures(folder, {std::filesystem::canonical(tree)}, files, skipped);
    if (options.verify) drop_unreadable(files, skipped);
    if (files.empty()) {
      ++skipped.other;
      continue;
    }
    const auto label = static_cast<std::int32_t>(images.class_names.size());
    images.class_names.push_back(utf8(folder.filename()));
    for (const Path& file : files) {
      images.items.push_back(
          {utf8(file.lexically_relative(tree)), label,
           [path = file.native(), format = options.format] { return load_image(path, format); }});
    }
  }
  require(images.size() > 0, tree,
          " has no folders of readable pictures; it needs one for each class",
          skipped.unreadable.empty() ? "" : " (" + skipped.unreadable.front() + ")");
  return images;
}

/// The folder in `parent` that has one of these names, in any case.
inline std::optional<Path> find_split(const Path& parent, const std::set<std::string>& names) {
  Skipped ignored;
  std::vector<Path> found;
  for (const Path& path : visible_entries(parent, ignored)) {
    if (is_folder(path) && names.contains(lower_case(utf8(path.filename())))) found.push_back(path);
  }
  require(found.size() < 2, parent, " has several folders for one purpose: ", join(found));
  if (found.empty()) return std::nullopt;
  // "train" is also a vehicle. A split holds folders, where a class holds pictures.
  const std::vector<Path> inside = visible_entries(found.front(), ignored);
  const bool is_a_class = std::none_of(inside.begin(), inside.end(), is_folder) && !inside.empty();
  return is_a_class ? std::nullopt : std::optional(found.front());
}

}  // namespace detail

VIT_API std::vector<Path> find_pictures(const Path& folder, Skipped& skipped) {
  std::vector<Path> found;
  detail::collect_pictures(folder, {}, found, skipped);
  return found;
}

VIT_API ImageSet load_image_set(const Path& folder, const ImageSetOptions& options) {
  if (const std::optional<Path> cifar = find_cifar(folder)) {
    std::vector<Path> batches;
    for (int i = 1; i <= 5; ++i) batches.push_back(*cifar / text("data_batch_", i, ".bin"));
    return {read_cifar(batches), read_cifar({*cifar / "test_batch.bin"}), true, true};
  }

  ImageSet set;
  const std::optional<Path> train = detail::find_split(folder, {"train", "training"});
  const std::optional<Path> validation = detail::find_split(folder, {"val", "valid", "validation"});
  require(train || !validation, folder, " has no train/ beside ",
          validation.value_or(Path{}).filename());
  set.train = detail::read_classes(train.value_or(folder), options, set.skipped);
  set.has_own_split = validation.has_value();
  if (validation) {
    set.validation =
        detail::read_classes(*validation, options, set.skipped)
            .relabelled(set.train.class_names, text("the classes of ", train.value_or(folder)));
  } else if (options.validation_share != 0) {
    set.validation = set.train.split_off(options.validation_share);
  }
  return set;
}

}  // namespace vit
