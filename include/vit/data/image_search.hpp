/// Walking through folders in search of images.
#pragma once

#include <algorithm>
#include <cctype>
#include <set>
#include <string>
#include <vector>

#include "vit/core/shape.hpp"
#include "vit/image/image_kind.hpp"
#include "vit/io/file.hpp"

namespace vit {

/// What a search through folders left out.
struct Skipped {
  Index hidden = 0;                       ///< files and folders
  Index other = 0;                        ///< files that are no images, and folders with none
  std::vector<std::string> unreadable{};  ///< why, for each such image or subfolder
  std::vector<std::string> folders{};     ///< why, for each folder that could be a class or a split
  std::vector<std::string> duplicates{};  ///< each validation image that is a training image too
};

#ifdef VIT_DEFINE_IO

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
inline bool is_image_file(const Path& path) {
  static const std::set<std::string> extensions{".jpg",  ".jpeg", ".jpe",  ".jfif", ".png",  ".bmp",
                                                ".gif",  ".webp", ".heic", ".heif", ".avif", ".tif",
                                                ".tiff", ".hif",  ".jxl",  ".ppm",  ".pgm"};
  if (extensions.contains(lower_case(utf8(path.extension())))) return true;
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  const os::File file = os::open(path, "rb");
  std::string start(kImageSignatureBytes, '\0');
  if (file == nullptr || std::fread(start.data(), 1, start.size(), file.get()) == 0) return false;
  // A BMP's two letters prove too little, and cameras' raw files start as a TIFF does.
  const std::optional<ImageKind> kind = image_kind(start);
  return kind && kind != ImageKind::bmp && kind != ImageKind::tiff;
}

inline Path real_path(const Path& folder) {
  std::error_code ignored;  // reading the folder will tell
  return std::filesystem::canonical(folder, ignored);
}

/// Counts an entry that is neither a folder nor an image. If its kind cannot be found out, it may
/// be a folder: one in a folder without search permission, or a link to a disk that is not mounted.
inline void skip_entry(const Path& path, Skipped& skipped) {
  std::error_code error;
  const bool is_gone = status(path, error).type() == std::filesystem::file_type::not_found;
  if (error && !(is_gone && path.has_extension())) {
    skipped.unreadable.push_back(text("cannot read ", path, ": ", error.message()));
  } else {
    ++skipped.other;
  }
}

/// Throws only if `folder` itself cannot be read. A link to a folder in `seen` would be a loop, or
/// give its images twice.
inline void collect_images(const Path& folder, std::set<Path>& seen, std::vector<Path>& found,
                           Skipped& skipped) {
  if (!seen.insert(real_path(folder)).second) return;
  for (const Path& path : visible_entries(folder, skipped)) {
    if (is_folder(path)) {
      try {
        collect_images(path, seen, found, skipped);
      } catch (const Error& error) {
        skipped.unreadable.emplace_back(error.what());
      }
    } else if (is_image_file(path)) {
      found.push_back(path);
    } else {
      skip_entry(path, skipped);
    }
  }
}

/// The images under a class or a split, not following links back to the folder that holds it.
inline std::vector<Path> images_under(const Path& folder, Skipped& skipped) {
  std::vector<Path> found;
  std::set<Path> seen{real_path(folder.parent_path())};
  collect_images(folder, seen, found, skipped);
  return found;
}

}  // namespace detail

#endif

}  // namespace vit
