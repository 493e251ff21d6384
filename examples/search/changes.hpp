/// How folders of images differ from their index.
#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <string>
#include <vector>

#include <vit/data/image_folder.hpp>

#include "../common/problems.hpp"
#include "image_index.hpp"

namespace examples {

struct Changes {
  std::vector<IndexedFile>
      to_embed{};               ///< new and changed images, in the order of their real paths
  std::vector<bool> to_drop{};  ///< by row: changed and deleted images, and second names
  vit::Index deleted = 0;       ///< of those rows, the ones whose paths leave the index
};

/// The images that the named folders hold now.
class FolderScan {
 public:
  FolderScan(const std::vector<vit::Path>& named, Problems& problems) : problems_(problems) {
    for (const vit::Path& path : named) add(path);
  }

  Changes changes_to(const ImageIndex& index) {
    Changes changes{.to_drop = std::vector<bool>(index.size())};
    std::map<vit::Path, vit::Index> kept;  // rows, by the folder that may be an unmounted disk
    for (vit::Index row = 0; row < index.size(); ++row) {
      const IndexedFile old = index.file(row);
      const std::string real = images_.contains(old.path) ? old.path : real_path(old.path);
      if (const auto found = images_.find(real); found != images_.end()) {
        Image& now = found->second;
        const bool same =
            now.stamp.size == old.stamp.size && now.stamp.modified == old.stamp.modified;
        // A row through a link gives way to the real path. Among links, the first row stays.
        const bool gives_way = now.is_indexed || (now.path == real && old.path != real);
        changes.to_drop[row] = !same || gives_way;
        now.is_indexed |= !changes.to_drop[row];
        if (changes.to_drop[row] && old.path != now.path) ++changes.deleted;
      } else if (gone_.erase(real) > 0 || is_deleted(old, real, kept)) {
        changes.to_drop[row] = true;
        ++changes.deleted;
      }
    }
    for (const auto& [path, problem] : gone_) problems_.report(problem);
    for (const auto& [folder, rows] : kept) {
      problems_.report(vit::text(folder, " may be a disk that is not mounted, so its ", rows,
                                 " images stay in the index"));
    }
    for (const auto& [real, image] : images_) {
      if (!image.is_indexed) changes.to_embed.push_back({image.stamp, image.path});
    }
    return changes;
  }

 private:
  using FileClock = std::filesystem::file_time_type::clock;

  struct Image {
    IndexedFile::Stamp stamp;
    std::string path;  ///< the real one if that is in a named folder, or else the first link to it
    bool is_indexed = false;
  };

  /// Nanoseconds since 1970. Each standard library has its own epoch, whole seconds from that.
  static std::int64_t unix_time(FileClock::time_point time) {
    using namespace std::chrono;
    static const auto epoch = round<seconds>(system_clock::now().time_since_epoch() -
                                             FileClock::now().time_since_epoch());
    return duration_cast<nanoseconds>(time.time_since_epoch() + epoch).count();
  }

  /// What the paths under a folder start with.
  static std::string prefix(const vit::Path& folder) { return vit::utf8(folder / ""); }

  static bool is_gone(const vit::Path& path) {
    std::error_code ignored;
    return symlink_status(path, ignored).type() == std::filesystem::file_type::not_found;
  }

  /// With links followed as far as they lead, so the file need not exist.
  static vit::Path resolved(const vit::Path& path) {
    std::error_code error;
    const vit::Path real = weakly_canonical(absolute(path, error), error);
    return error ? path : real;
  }

  /// The same, but resolving each folder once.
  std::string real_path(const std::string& name) {
    const vit::Path file = vit::path_of(name);
    std::error_code ignored;
    if (is_symlink(file, ignored)) return vit::utf8(resolved(file));
    const auto [folder, is_new] = real_folders_.try_emplace(file.parent_path());
    if (is_new) folder->second = resolved(folder->first);
    return vit::utf8(folder->second / file.filename());
  }

  /// A folder has one name in the index, however it is typed.
  void add(const vit::Path& named) {
    std::error_code error;
    const vit::Path path = std::filesystem::canonical(named, error);
    if (error)
      return add_missing(resolved(named), vit::text("cannot read ", named, ": ", error.message()));
    try {
      if (!is_directory(path)) return add_image(path, path.parent_path());
      vit::Skipped skipped;
      const std::vector<vit::Path> found = vit::find_images(path, skipped);
      for (const std::string& problem : skipped.unreadable) problems_.report(problem);
      for (const vit::Path& file : found) add_image(file, path);
      if (!std::filesystem::is_empty(path)) searched_.push_back(prefix(path));
      vit::require(!found.empty(), "there are no images in ", named);
    } catch (const vit::Error& problem) {
      problems_.report(problem.what());
    }
  }

  void add_missing(const vit::Path& path, const std::string& problem) {
    missing_.push_back(prefix(path));
    std::error_code error;
    if (is_gone(path) && !std::filesystem::is_empty(path.parent_path(), error) && !error) {
      gone_[vit::utf8(path)] = problem;
    } else {
      problems_.report(problem);
    }
  }

  /// The stamp is taken before the image is read, so a later change cannot go unseen.
  void add_image(const vit::Path& file, const vit::Path& named_folder) {
    std::error_code error;
    const auto size = static_cast<std::int64_t>(file_size(file, error));
    const auto modified = error ? FileClock::time_point{} : last_write_time(file, error);
    if (error) return problems_.report(vit::text("cannot read ", file, ": ", error.message()));
    const IndexedFile::Stamp stamp{size, unix_time(modified), unix_time(FileClock::now())};
    const std::string real = real_path(vit::utf8(file));
    Image& image = images_.try_emplace(real, Image{stamp, vit::utf8(file)}).first->second;
    if (real.starts_with(prefix(named_folder))) image.path = real;
  }

  /// For a file that was not found. Embedding it again is slow, so any doubt keeps its row.
  bool is_deleted(const IndexedFile& file, const std::string& real,
                  std::map<vit::Path, vit::Index>& kept) const {
    const auto holds = [&](const std::string& folder) {
      return file.path.starts_with(folder) || real.starts_with(folder);
    };
    if (std::none_of(searched_.begin(), searched_.end(), holds) ||
        std::any_of(missing_.begin(), missing_.end(), holds))
      return false;

    vit::Path nearest = vit::path_of(real);
    if (!is_gone(nearest)) return false;  // as in a hidden or unreadable folder
    while (is_gone(nearest) && nearest.has_relative_path()) nearest = nearest.parent_path();
    std::error_code error;
    const std::int64_t modified = unix_time(last_write_time(nearest, error));
    if (error) return false;  // as for a link to a disk that is not there

    // Deleting from a folder updates its time. One that has lost all its images without that is
    // another folder: the one that a disk was mounted over.
    constexpr std::int64_t kCoarsestTick = 2'000'000'000;  // FAT's
    const auto next = images_.lower_bound(prefix(nearest));
    const bool has_images = next != images_.end() && next->first.starts_with(prefix(nearest));
    if (has_images || modified >= file.stamp.indexed - kCoarsestTick) return true;
    ++kept[nearest];
    return false;
  }

  Problems& problems_;
  std::map<std::string, Image> images_;  // by real path
  std::map<vit::Path, vit::Path> real_folders_;
  std::vector<std::string> searched_;  // without empty folders, which may be mount points
  // Named paths that cannot be reached, as prefixes. They may be disks that are away, so the rows
  // under them stay, even if a folder above them was searched.
  std::vector<std::string> missing_;
  // Those of them whose folder holds other things, each with the problem to report unless it turns
  // out to be a deleted image.
  std::map<std::string, std::string> gone_;
};

}  // namespace examples
