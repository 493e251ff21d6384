#pragma once

#include <algorithm>
#include <chrono>
#include <span>
#include <string>
#include <vector>

#include "image_index.hpp"

namespace examples {

/// The one process that changes an index. The index is valid wherever this is killed.
class IndexWriter {
 public:
  IndexWriter(IndexFolder folder, ModelIdentity model)
      : folder_(std::move(folder)), model_(std::move(model)) {
    read();  // first, so that a folder that is refused gets no lock files
    lock_ = folder_.lock_for_writing();
    const ImageIndex index = read();
    size_ = index.size();
    width_ = index.width();
    path_bytes_ = index.path_bytes();
    folder_.remove_leftovers();
    if (width_ > 0) append("", "");  // which cuts off what a killed run appended to one array alone
  }

  /// The rows that have been committed.
  ImageIndex read() const { return {folder_, model_}; }
  vit::Index size() const { return size_; }

  /// `embedding` has length 1. The row is safe after the next `commit`.
  void add(IndexedFile file, std::span<const float> embedding) {
    if (width_ == 0) create(std::ssize(embedding));
    vit::require(std::ssize(embedding) == width_, folder_.embeddings(), " has rows of ", width_,
                 " numbers, and the model gives ", embedding.size());
    new_files_.push_back(std::move(file));
    new_embeddings_.append(reinterpret_cast<const char*>(embedding.data()), embedding.size_bytes());
  }

  /// Often enough that little work can be lost, and seldom enough that the disk costs no time.
  void commit_if_due() {
    if (new_files_.size() >= 1024 || Clock::now() - committed_ > std::chrono::seconds(5)) commit();
  }

  void commit() {
    committed_ = Clock::now();
    if (new_files_.empty()) return;
    vit::Index longest = 0;
    for (const IndexedFile& file : new_files_) longest = std::max(longest, std::ssize(file.path));
    if (longest > path_bytes_) widen_paths(vit::round_up(longest, 64));
    std::string rows;
    for (const IndexedFile& file : new_files_) rows += file.encode(path_bytes_);
    append(new_embeddings_, rows);
    size_ += std::ssize(new_files_);
    new_files_.clear();
    new_embeddings_.clear();
  }

  /// Takes a flag for each committed row. The other rows are copied, in their order.
  void drop(const std::vector<bool>& dropped) {
    rewrite_arrays(dropped);
    size_ -= std::count(dropped.begin(), dropped.end(), true);
  }

 private:
  using Clock = std::chrono::steady_clock;

  void create(vit::Index width) {
    width_ = width;
    path_bytes_ = 64;
    model_.save(folder_.identity());
    rewrite_arrays(/*dropped=*/{});  // with no rows yet
  }

  void rewrite_arrays(const std::vector<bool>& dropped) const {
    vit::NpyWriter embeddings(folder_.next_embeddings(), vit::NpyHeader::kFloat32, {width_});
    vit::NpyWriter files(folder_.next_files(), IndexedFile::dtype(path_bytes_));
    copy_rows(dropped, embeddings, files);
    embeddings.commit();
    swap_in(files);
  }

  void append(std::string_view embeddings, std::string_view files) const {
    const auto lock = folder_.lock_arrays();
    vit::append_npy_rows(folder_.embeddings(), size_, width_ * sizeof(float), embeddings);
    vit::append_npy_rows(folder_.files(), size_, IndexedFile::row_bytes(path_bytes_), files);
  }

  void copy_rows(const std::vector<bool>& dropped, vit::NpyWriter& embeddings,
                 vit::NpyWriter& files) const {
    constexpr vit::Index kRows = 1024;
    const ImageIndex old = read();
    for (vit::Index number = 0; number < old.blocks(kRows); ++number) {
      const vit::Range rows = old.block(number, kRows);
      const vit::Tensor block = old.embeddings(rows);
      for (vit::Index row = rows.begin; row < rows.end; ++row) {
        if (dropped[row]) continue;
        embeddings.add(block.data() + (row - rows.begin) * width_, width_ * sizeof(float));
        add_row(files, old.file(row));
      }
    }
  }

  void swap_in(vit::NpyWriter& files) const {
    files.commit();
    folder_.rename_next_arrays();
  }

  /// The rows stay the same, so the embeddings need no copy.
  void widen_paths(vit::Index path_bytes) {
    path_bytes_ = path_bytes;
    vit::NpyWriter files(folder_.next_files(), IndexedFile::dtype(path_bytes_));
    {
      const ImageIndex old = read();  // Windows cannot replace a file that is open
      for (vit::Index row = 0; row < old.size(); ++row) add_row(files, old.file(row));
    }
    swap_in(files);
  }

  void add_row(vit::NpyWriter& files, const IndexedFile& file) const {
    const std::string row = file.encode(path_bytes_);
    files.add(row.data(), row.size());
  }

  IndexFolder folder_;
  ModelIdentity model_;
  vit::os::File lock_;
  vit::Index size_ = 0;
  vit::Index width_ = 0;
  vit::Index path_bytes_ = 0;
  std::vector<IndexedFile> new_files_;
  std::string new_embeddings_;
  Clock::time_point committed_ = Clock::now();
};

}  // namespace examples
