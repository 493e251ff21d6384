#pragma once

#include <algorithm>
#include <cctype>
#include <set>

#include "vit/data/cifar.hpp"
#include "vit/data/image_folder.hpp"
#include "vit/io/image_file.hpp"
#include "vit/io/json_text.hpp"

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
  std::vector<Path> paths;
  for (std::filesystem::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    const std::string name = utf8(entry->path().filename());
    if (name.starts_with('.') || name == "__MACOSX" || name == "lost+found") {
      ++skipped.hidden;
    } else {
      paths.push_back(entry->path());
    }
  }
  if (error) fail("cannot read the folder ", folder, ": ", error.message());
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

inline Path real_path(const Path& folder) {
  std::error_code ignored;  // reading the folder will tell
  return std::filesystem::canonical(folder, ignored);
}

/// A link to a folder in `seen` would be a loop, or give its pictures twice.
inline void collect_pictures(const Path& folder, std::set<Path>& seen, std::vector<Path>& found,
                             Skipped& skipped) {
  if (!seen.insert(real_path(folder)).second) return;
  for (const Path& path : visible_entries(folder, skipped)) {
    if (is_folder(path)) {
      collect_pictures(path, seen, found, skipped);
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
    std::set<Path> seen{real_path(tree)};
    if (is_folder(folder)) collect_pictures(folder, seen, files, skipped);
    if (options.verify) drop_unreadable(files, skipped);
    if (files.empty()) {
      ++skipped.other;
      if (is_folder(folder))
        skipped.folders.push_back(text(folder, " has no usable picture, so it is no class"));
      continue;
    }
    const auto label = static_cast<std::int32_t>(images.class_names.size());
    const std::string& name = images.class_names.emplace_back(utf8(folder.filename()));
    require(json_string(name).find("\xef\xbf\xbd") == std::string::npos, folder,
            " cannot name a class: its name is not UTF-8");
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

inline std::optional<Path> find_training(const Path& parent) {
  return find_split(parent, {"train", "training"});
}
inline std::optional<Path> find_validation(const Path& parent) {
  return find_split(parent, {"val", "valid", "validation"});
}

/// Notes the other folders beside `train`. Without `validation`, "train" may be one class of many.
inline void note_unused(const Path& train, const std::optional<Path>& validation,
                        Skipped& skipped) {
  for (const Path& path : visible_entries(train.parent_path(), skipped)) {
    if (!is_folder(path) || path == train || path == validation) continue;
    Skipped ignored;
    const bool is_no_class = validation || lower_case(utf8(path.filename())).starts_with("test");
    require(is_no_class || find_pictures(path, ignored).empty(), "cannot tell whether ", train,
            " is the training set, or a class like ", path,
            "; give the first as the data, or rename it");
    skipped.folders.push_back(text(path, " is not used"));
  }
}

}  // namespace detail

VIT_API std::vector<Path> find_pictures(const Path& folder, Skipped& skipped) {
  std::vector<Path> found;
  std::set<Path> seen;
  detail::collect_pictures(folder, seen, found, skipped);
  return found;
}

VIT_API ImageSet load_image_set(const Path& folder, const ImageSetOptions& options) {
  require(options.validation_share >= 0 && options.validation_share < 1,
          "the validation share must be from 0 to below 1, not ", options.validation_share);
  if (const std::optional<Path> cifar = find_cifar(folder)) {
    std::vector<Path> batches;
    for (int i = 1; i <= 5; ++i) batches.push_back(*cifar / text("data_batch_", i, ".bin"));
    const Path test = *cifar / "test_batch.bin";
    return {read_cifar(batches), read_cifar({test}), test, true};
  }

  ImageSet set;
  const std::optional<Path> train = detail::find_training(folder);
  const std::optional<Path> validation = detail::find_validation(folder);
  require(train || !validation, folder, " has no train/ beside ",
          validation.value_or(Path{}).filename());
  if (train) detail::note_unused(*train, validation, set.skipped);
  set.train = detail::read_classes(train.value_or(folder), options, set.skipped);
  set.validation_source = validation.value_or(train.value_or(folder));
  if (validation) {
    set.validation =
        detail::read_classes(*validation, options, set.skipped)
            .relabelled(set.train.class_names, text("the classes of ", train.value_or(folder)));
  } else if (options.validation_share != 0) {
    set.validation = set.train.split_off(options.validation_share);
  }
  return set;
}

VIT_API ImageSet load_images_to_score(const Path& folder, const ImageSetOptions& options) {
  if (find_cifar(folder)) return load_image_set(folder, options);
  std::optional<Path> split = detail::find_validation(folder);
  if (!split) split = detail::find_split(folder, {"test", "testing"});
  if (!split) split = detail::find_training(folder);
  ImageSet set{.validation_source = split.value_or(folder)};
  set.validation = detail::read_classes(set.validation_source, options, set.skipped);
  return set;
}

}  // namespace vit
