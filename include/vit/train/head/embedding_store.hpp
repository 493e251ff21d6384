#pragma once

#include <cstring>
#include <optional>
#include <unordered_map>

#include "vit/core/hash.hpp"
#include "vit/train/evaluate.hpp"
#include "vit/train/head/options.hpp"

namespace vit::detail {

/// Embeddings by their samples' keys, in memory or in a file that only grows. A record is a
/// checksum of its rest, the key, and the floats.
class EmbeddingStore {
 public:
  /// A file `kept` outlives the store, and its whole records are taken up again. Without one, a
  /// temporary file is used if `samples` would fill more than half of the options' memory.
  EmbeddingStore(Index width, Index samples, const HeadOptions& options, Path kept = {})
      : width_(width), is_temporary_(kept.empty()), path_(std::move(kept)) {
    if (is_temporary_ && samples * record_bytes() <= options.memory_bytes / 2) {
      memory_.reserve(samples * record_bytes());
      return;
    }
    if (is_temporary_) {
      path_ = options.spill_folder.empty() ? std::filesystem::temp_directory_path()
                                           : options.spill_folder;
      path_ /= text("vit-embeddings.", os::process_id(), '-', static_cast<const void*>(this));
    } else if (std::filesystem::exists(path_)) {
      take_up_file();
    }
    writer_ = os::open(path_, is_temporary_ ? "wbx" : "ab");
    require_io(writer_ != nullptr, "write", path_);
    reader_.emplace(path_);
  }

  ~EmbeddingStore() {
    writer_.reset();
    reader_.reset();
    std::error_code ignored;
    if (is_temporary_ && !path_.empty()) std::filesystem::remove(path_, ignored);
  }
  EmbeddingStore(const EmbeddingStore&) = delete;
  EmbeddingStore& operator=(const EmbeddingStore&) = delete;

  Index width() const { return width_; }
  Index size() const { return records_; }
  std::size_t bytes_in_memory() const { return memory_.size(); }
  bool has(std::uint64_t key) const { return offsets_.contains(key); }

  /// Many threads may read at once.
  void read(std::uint64_t key, std::span<float> embedding) const {
    read_bytes(embedding.data(), offsets_.at(key) + kHeaderBytes, embedding.size_bytes());
  }

  static std::string record_of(std::uint64_t key, std::span<const float> embedding) {
    std::string record(kHeaderBytes + embedding.size_bytes(), '\0');
    std::memcpy(&record[kWord], &key, kWord);
    std::memcpy(&record[kHeaderBytes], embedding.data(), embedding.size_bytes());
    const std::uint64_t checksum = hash_bytes(std::string_view(record).substr(kWord));
    std::memcpy(record.data(), &checksum, kWord);
    return record;
  }

  void append(const std::string& records) {
    if (writer_ == nullptr) {
      memory_ += records;
    } else {
      require_io(std::fwrite(records.data(), 1, records.size(), writer_.get()) == records.size() &&
                     std::fflush(writer_.get()) == 0,
                 "write", path_);
    }
    for (std::size_t at = 0; at < records.size(); at += record_bytes()) note(&records[at]);
  }

  /// Gives the other ranks, whose stores are empty, what rank 0 has.
  void share(Communicator& ranks) {
    if (ranks.size() == 1) return;
    constexpr Index kAtOnce = 4096;
    Index count = records_;
    ranks.broadcast(std::as_writable_bytes(std::span(&count, 1)));
    for (Index first = 0; first < count; first += kAtOnce) {
      std::string records(std::min(kAtOnce, count - first) * record_bytes(), '\0');
      if (ranks.rank() == 0) read_bytes(records.data(), first * record_bytes(), records.size());
      ranks.broadcast(std::as_writable_bytes(std::span(records)));
      if (ranks.rank() != 0) append(records);
    }
  }

 private:
  static constexpr std::size_t kWord = sizeof(std::uint64_t);
  static constexpr std::size_t kHeaderBytes = 2 * kWord;

  static std::uint64_t word_at(const char* bytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes, kWord);
    return word;
  }

  std::size_t record_bytes() const { return kHeaderBytes + width_ * sizeof(float); }
  void note(const char* record) { offsets_[word_at(record + kWord)] = records_++ * record_bytes(); }

  void read_bytes(void* to, std::uint64_t offset, std::size_t bytes) const {
    if (reader_) return reader_->read(to, offset, bytes);
    std::memcpy(to, &memory_[offset], bytes);
  }

  /// Cuts the file off where a crash has left it incomplete.
  void take_up_file() {
    std::string record(record_bytes(), '\0');
    for (const InputFile file(path_); (records_ + 1) * record.size() <= file.size();) {
      file.read(record.data(), records_ * record.size(), record.size());
      if (word_at(record.data()) != hash_bytes(std::string_view(record).substr(kWord))) break;
      note(record.data());
    }
    std::filesystem::resize_file(path_, records_ * record.size());
  }

  Index width_;
  bool is_temporary_;
  Path path_;
  os::File writer_;
  std::optional<InputFile> reader_;
  std::string memory_;
  Index records_ = 0;
  std::unordered_map<std::uint64_t, std::uint64_t> offsets_;
};

}  // namespace vit::detail
