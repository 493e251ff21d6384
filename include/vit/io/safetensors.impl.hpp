#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "vit/core/backend.hpp"
#include "vit/io/json.hpp"
#include "vit/io/safetensors.hpp"

namespace vit {
namespace detail {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

inline constexpr std::pair<DType, std::string_view> kStoredTypes[] = {
    {DType::f32, "F32"}, {DType::f16, "F16"}, {DType::bf16, "BF16"}};

inline std::string_view stored_name(DType dtype) {
  for (const auto& [type, name] : kStoredTypes) {
    if (type == dtype) return name;
  }
  fail("weights are saved as fp32, fp16 or bf16, not as ", dtype);
}

inline DType stored_type(const JsonValue& name) {
  for (const auto& [type, known] : kStoredTypes) {
    if (name.as<std::string>() == known) return type;
  }
  name.expect(false, "F32, F16 or BF16");
  return {};
}

inline Shape stored_shape(const JsonValue& sizes, const std::string& source) {
  const std::vector<Index> list = sizes.as_list<Index>();
  try {
    return Shape(list);
  } catch (const Error& error) {
    fail(source, ": ", error.what());
  }
}

inline void expect_to_fit_fp16(const std::string& name, const Tensor& tensor) {
  for (const float value : tensor.values()) {
    require(!(std::abs(value) >= 65520), "the tensor ", name, " holds ", value,
            ", which is too large for fp16; save it as bf16 or fp32");
  }
}

}  // namespace detail

VIT_API void write_safetensors(AtomicFile& file, const NamedTensors& tensors,
                               const Metadata& metadata, DType dtype) {
  // A file that could not be read again must not take the place of one that can.
  require(tensors.size() <= SafetensorsFile::kMostTensors, "cannot save ", tensors.size(),
          " tensors in one file; the limit is ", SafetensorsFile::kMostTensors);
  Json header = {{"__metadata__", metadata}};
  std::uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    require(tensor.dtype() == DType::f32, "cannot save the tensor ", name, ": it is ",
            tensor.dtype(), ", not fp32");
    const std::uint64_t end = offset + tensor.size() * size_of(dtype);
    header[name] = {{"dtype", detail::stored_name(dtype)},
                    {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string padded = to_text(header);
  padded.resize(round_up(std::ssize(padded) + 8, 64) - 8, ' ');  // the data starts on a cache line
  const std::uint64_t length = padded.size();
  require(length <= kMostJsonBytes, "cannot save a header of ", length, " bytes; the limit is ",
          kMostJsonBytes);
  file.write(&length, sizeof length);
  file.write(padded);

  for (const auto& [name, tensor] : tensors) {
    Tensor stored = tensor.to(Device::cpu());
    if (dtype == DType::f16) detail::expect_to_fit_fp16(name, stored);
    stored = stored.backend().convert(stored, dtype);
    file.write(stored.raw(), stored.bytes());
  }
}

VIT_API SafetensorsFile::SafetensorsFile(InputFile file) : file_(std::move(file)) {
  const Path& path = file_.path();
  const std::string source = text(path);
  std::uint64_t length = 0;
  file_.read(&length, 0, sizeof length);
  require(length <= kMostJsonBytes, path, " is not a safetensors file: its header claims ", length,
          " bytes");
  std::string content(std::min(length, file_.size()), '\0');
  file_.read(content.data(), sizeof length, content.size());
  const Json document = parse_json(content, source);
  const JsonValue header(document, source);

  const std::size_t count = document.size() - document.count("__metadata__");
  require(count <= kMostTensors, path, " has ", count, " tensors; the limit is ", kMostTensors);
  const std::uint64_t data_start = sizeof length + length;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  for (const std::string& name : header.keys()) {
    const JsonValue entry = header[name];
    if (name == "__metadata__") {
      if (entry.json().is_null()) continue;
      for (const std::string& key : entry.keys()) entry.read(key, metadata_[key]);
      continue;
    }
    const DType dtype = detail::stored_type(entry["dtype"]);
    const Shape shape = detail::stored_shape(entry["shape"], source);
    const auto offsets = entry["data_offsets"].as_list<std::uint64_t>();
    const std::uint64_t bytes = shape.elements() * size_of(dtype);
    entry["data_offsets"].expect(offsets.size() == 2 && offsets[0] + bytes == offsets[1],
                                 text("a range of ", bytes, " bytes"));
    require(data_start + offsets[1] <= file_.size(), path, " is cut short: it has ", file_.size(),
            " bytes, but the tensor ", to_text(name), " ends at byte ", data_start + offsets[1]);
    if (bytes > 0) ranges.emplace_back(data_start + offsets[0], data_start + offsets[1]);
    entries_[name] = {dtype, shape, data_start + offsets[0]};
  }
  std::sort(ranges.begin(), ranges.end());
  std::uint64_t claimed = data_start;
  for (const auto& [begin, end] : ranges) {
    require(begin == claimed, path, " is damaged: its tensors overlap or leave a gap at byte ",
            begin);
    claimed = end;
  }
  require(claimed == file_.size(), path, " has ", file_.size(), " bytes, but its header describes ",
          claimed);
}

VIT_API void SafetensorsFile::read(const std::string& name, const Tensor& target) const {
  const auto found = entries_.find(name);
  require(found != entries_.end() && found->second.shape.elements() == target.size(), path(),
          " has no tensor ", name, " of ", target.size(), " elements");
  const Entry& entry = found->second;
  const bool in_place = entry.dtype == target.dtype() && target.device().is_host();
  const Tensor stored = in_place ? target : Tensor::empty(target.shape(), entry.dtype);
  file_.read(stored.raw(), entry.offset, stored.bytes());
  if (in_place) return;
  target.copy_from(stored.backend().convert(stored, DType::f32));
}

VIT_API NamedTensors SafetensorsFile::read_all() const {
  NamedTensors tensors;
  for (const auto& [name, entry] : entries_) tensors[name] = Tensor::empty(entry.shape);
  read_into(tensors);
  return tensors;
}

VIT_API void SafetensorsFile::read_into(const NamedTensors& targets) const {
  const Path& path = file_.path();
  for (const auto& [name, target] : targets) {
    const auto entry = entries_.find(name);
    require(entry != entries_.end(), path, " is of another model: it has no tensor ", name);
    require(entry->second.shape == target.shape(), path, " is of another model: its ", name,
            " has the shape ", entry->second.shape, ", not ", target.shape());
  }
  for (const auto& [name, entry] : entries_) {
    if (!targets.contains(name))
      fail(path, " is of another model: it has an extra tensor ", to_text(name));
  }

  for (const auto& [name, target] : targets) read(name, target);
}

}  // namespace vit
