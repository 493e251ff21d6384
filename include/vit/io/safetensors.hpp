/// The safetensors format: the length of a JSON header, the header, then the tensors' bytes.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "vit/core/api.hpp"
#include "vit/core/file.hpp"
#include "vit/core/tensor.hpp"

namespace vit {

using NamedTensors = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

/// Writes fp32 tensors as `dtype`. The same tensors always give the same bytes.
VIT_API void write_safetensors(AtomicFile& file, const NamedTensors& tensors,
                               const Metadata& metadata, DType dtype = DType::f32);

/// An open file. Its header has been checked against its size, and no tensor is read until asked
/// for.
class SafetensorsFile {
 public:
  static constexpr std::size_t kMostTensors = 1 << 16;

  VIT_API explicit SafetensorsFile(InputFile file);
  explicit SafetensorsFile(const Path& path) : SafetensorsFile(InputFile(path)) {}

  const Path& path() const { return file_.path(); }
  const Metadata& metadata() const { return metadata_; }

  struct Entry {
    DType dtype;
    Shape shape;
    std::uint64_t offset;  ///< from the start of the file
  };

  const std::map<std::string, Entry>& entries() const { return entries_; }

  /// Fills an fp32 tensor that has as many elements as the named one. Many threads may read at
  /// once.
  VIT_API void read(const std::string& name, const Tensor& target) const;

  /// Every tensor, as fp32 on the host.
  VIT_API NamedTensors read_all() const;

  /// Fills fp32 tensors from the file's, which must have exactly these names and shapes.
  /// If they do not, nothing is changed.
  VIT_API void read_into(const NamedTensors& targets) const;

 private:
  InputFile file_;
  Metadata metadata_;
  std::map<std::string, Entry> entries_;
};

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/io/safetensors.impl.hpp"
#endif
