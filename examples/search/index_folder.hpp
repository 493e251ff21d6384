/// The files of an image index, and the locks that let processes share them.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstring>
#include <string>
#include <thread>

#include <vit/core/shape.hpp>
#include <vit/io/file.hpp>

#include "layout.hpp"

namespace examples {

/// A row of `files.npy`. Times are nanoseconds since 1970.
struct IndexedFile {
  struct Stamp {
    std::int64_t size = 0;
    std::int64_t modified = 0;
    std::int64_t indexed = 0;
  };

  Stamp stamp{};
  std::string path{};  ///< absolute; stored last, and padded with NULs
  Layout layout{};

  static std::string dtype(vit::Index path_bytes) {
    return vit::text("[('size', '<i8'), ('modified', '<i8'), ('indexed', '<i8'), ",
                     "('layout', '|i1', (8, 8)), ('path', '|S", path_bytes, "')]");
  }

  static vit::Index row_bytes(vit::Index path_bytes) {
    return sizeof(Stamp) + sizeof(Layout) + path_bytes;
  }

  std::string encode(vit::Index path_bytes) const {
    std::string row(reinterpret_cast<const char*>(&stamp), sizeof stamp);
    row.append(reinterpret_cast<const char*>(&layout), sizeof layout).append(path);
    row.resize(row_bytes(path_bytes));
    return row;
  }

  static IndexedFile decode(const std::string& row) {
    IndexedFile file{.path = row.c_str() + row_bytes(0)};
    std::memcpy(&file.stamp, row.data(), sizeof(Stamp));
    std::memcpy(&file.layout, row.data() + sizeof(Stamp), sizeof(Layout));
    return file;
  }
};

/// Rows are appended to the two arrays in place, the embeddings first. To drop rows, both are
/// written anew as `*.next.npy`, the embeddings first, and then renamed.
struct IndexFolder {
  vit::Path path;

  vit::Path identity() const { return path / "index.json"; }
  vit::Path embeddings() const { return path / "embeddings.npy"; }
  vit::Path files() const { return path / "files.npy"; }
  vit::Path next_embeddings() const { return path / "embeddings.next.npy"; }
  vit::Path next_files() const { return path / "files.next.npy"; }

  bool has_arrays() const { return exists(embeddings()) || exists(files()); }

  /// Keeps other writers out for a whole run. Readers go on.
  vit::os::File lock_for_writing() const {
    vit::create_folder(path);
    vit::os::File lock = vit::os::open(path / ".lock", "a");
    vit::require_io(lock != nullptr && vit::os::open(path / kArraysLock, "a") != nullptr,
                    "write in", path);
    vit::require(vit::os::try_lock(lock.get()), "another run is writing to ", path,
                 "; a query that names no folder can use it meanwhile");
    return lock;
  }

  /// Held for the moment that it takes to open the arrays or to change them, so that they are seen
  /// as a pair. Whoever takes it does any renaming that is due, as after a killed run.
  vit::os::File lock_arrays() const {
    vit::os::File lock = vit::os::open(path / kArraysLock, "r");  // a copied index may have none
    while (lock != nullptr && !vit::os::try_lock(lock.get()))
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (exists(next_files())) {
      if (exists(next_embeddings())) std::filesystem::rename(next_embeddings(), embeddings());
      std::filesystem::rename(next_files(), files());
    }
    return lock;
  }

  /// Puts finished `*.next.npy` in the arrays' place, which taking the lock does.
  void rename_next_arrays() const { lock_arrays(); }

  /// What a killed run was writing. Only for the writer, after `lock_arrays`.
  void remove_leftovers() const {
    std::filesystem::remove(next_embeddings());
    for (const vit::Path& file : std::filesystem::directory_iterator(path)) {
      if (file.extension() != vit::AtomicFile::kExtension) continue;
      for (const vit::Path& own : {identity(), files(), next_embeddings(), next_files()}) {
        if (file.stem().stem() == own.filename()) std::filesystem::remove(file);
      }
    }
  }

 private:
  static constexpr const char* kArraysLock = ".arrays.lock";
};

}  // namespace examples
