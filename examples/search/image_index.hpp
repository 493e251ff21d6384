#pragma once

#include <cstdlib>
#include <optional>
#include <string>

#include <vit/core/tensor.hpp>
#include <vit/io/npy.hpp>

#include "index_folder.hpp"
#include "model_identity.hpp"

namespace examples {

/// An index as it was when it was opened, whatever a writer does later. It reads no row until it is
/// asked to, and many threads may ask at once.
class ImageIndex {
 public:
  /// A folder that holds no index gives an empty one. An index of another model is refused.
  ImageIndex(const IndexFolder& folder, const ModelIdentity& model) {
    const auto lock = folder.lock_arrays();
    if (exists(folder.identity())) model.expect_saved_in(folder.identity());
    if (!folder.has_arrays()) return;
    vit::require(exists(folder.identity()), folder.path,
                 " holds arrays but no index.json, so it is not an index; choose another folder");

    const Array& embeddings = embeddings_.emplace(folder.embeddings());
    const vit::Shape& shape = embeddings.header.shape;
    vit::require(
        embeddings.header.dtype == vit::NpyHeader::kFloat32 && shape.rank() == 2 && shape[1] > 0,
        folder.embeddings(), " is not a matrix of float32");
    width_ = shape[1];

    const Array& files = files_.emplace(folder.files());
    const std::string& dtype = files.header.dtype;
    path_bytes_ = std::strtol(dtype.c_str() + (dtype.rfind('S') + 1), nullptr, 10);
    vit::require(path_bytes_ > 0 && path_bytes_ <= 1 << 20 &&
                     dtype == IndexedFile::dtype(path_bytes_) && files.header.shape.rank() == 1,
                 folder.files(), " does not have the columns of an index");
    size_ = files.header.shape[0];  // a killed run may have left more embeddings
    vit::require(size_ <= shape[0], folder.embeddings(), " has ", shape[0], " rows for ", size_,
                 " files");
    embeddings.expect_bytes(size_ * width_ * sizeof(float));
    files.expect_bytes(size_ * IndexedFile::row_bytes(path_bytes_));
  }

  vit::Index size() const { return size_; }
  vit::Index width() const { return width_; }  ///< 0 if there are no arrays yet
  vit::Index path_bytes() const { return path_bytes_; }

  /// [rows, width], each of length 1. They are the file's own pages where it can be mapped.
  vit::Tensor embeddings(vit::Range rows) const {
    const auto& [file, header] = embeddings_.value();
    const std::uint64_t row_bytes = width_ * sizeof(float);
    const std::uint64_t offset = header.bytes + rows.begin * row_bytes;
    if (auto pages = file.map(offset, rows.size() * row_bytes))
      return vit::Tensor::adopt(std::move(pages), {rows.size(), width_});
    vit::Tensor copy = vit::Tensor::empty({rows.size(), width_});
    file.read(copy.data(), offset, copy.bytes());
    return copy;
  }

  IndexedFile file(vit::Index row) const {
    const auto& [file, header] = files_.value();
    std::string bytes(IndexedFile::row_bytes(path_bytes_), '\0');
    file.read(bytes.data(), header.bytes + row * bytes.size(), bytes.size());
    return IndexedFile::decode(bytes);
  }

  /// All rows, in `blocks(most)` ranges of at most `most`.
  vit::Index blocks(vit::Index most) const { return vit::ceil_div(size_, most); }
  vit::Range block(vit::Index number, vit::Index most) const {
    return {number * most, std::min((number + 1) * most, size_)};
  }

 private:
  struct Array {
    vit::InputFile file;
    vit::NpyHeader header;

    explicit Array(const vit::Path& path) : file(path), header(vit::NpyHeader::read(file)) {}

    void expect_bytes(std::uint64_t bytes) const {
      vit::require(file.size() >= header.bytes + bytes, file.path(), " is cut short");
      vit::require(header.bytes % sizeof(float) == 0, file.path(), " is damaged");
    }
  };

  std::optional<Array> embeddings_;
  std::optional<Array> files_;
  vit::Index size_ = 0;
  vit::Index width_ = 0;
  vit::Index path_bytes_ = 0;
};

}  // namespace examples
