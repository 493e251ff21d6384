/// NumPy's .npy format: a header that is a Python dict, then the elements in row-major order.
#pragma once

#include <charconv>
#include <string>
#include <string_view>
#include <vector>

#include "vit/core/shape.hpp"
#include "vit/io/file.hpp"

namespace vit {

struct NpyHeader {
  static constexpr const char* kFloat32 = "'<f4'";

  std::string dtype;      ///< in Python's syntax
  Shape shape;            ///< of rank 1 or more
  std::size_t bytes = 0;  ///< where the elements start

  /// For no rows yet, with room for any number.
  static NpyHeader empty(std::string dtype, const Shape& row_shape) {
    NpyHeader header{std::move(dtype), row_shape.stacked(0)};
    header.bytes = round_up(kPreamble + std::ssize(header.dict()) + 20, 64);
    return header;
  }

  /// Reads what `numpy.save` writes for a row-major array.
  static NpyHeader read(const InputFile& file) {
    const auto expect = [&](bool holds) {
      require(holds, file.path(), " is damaged, or is not a row-major NumPy array");
    };
    std::string content(kPreamble, '\0');
    file.read(content.data(), 0, kPreamble);
    expect(content.starts_with(kMagic));
    content.resize(static_cast<std::uint8_t>(content[8]) +
                   256 * static_cast<std::uint8_t>(content[9]));
    file.read(content.data(), kPreamble, content.size());

    const std::size_t middle = content.find(kBeforeShape, kBeforeType.size());
    expect(content.starts_with(kBeforeType) && middle != std::string::npos);
    std::vector<Index> sizes;
    for (const char* at = content.data() + middle + kBeforeShape.size(); *at != ')';) {
      const auto [end, error] =
          std::from_chars(at, content.data() + content.size(), sizes.emplace_back());
      expect(error == std::errc{} && sizes.back() >= 0);
      for (at = end; *at == ',' || *at == ' ';) ++at;
    }
    expect(!sizes.empty());
    return {content.substr(kBeforeType.size(), middle - kBeforeType.size()), Shape(sizes),
            kPreamble + content.size()};
  }

  std::string encode() const {
    const std::size_t length = bytes - kPreamble;
    std::string padded = dict();
    require(padded.size() < length, "a NumPy header has no room for the shape ", shape);
    padded.resize(length - 1, ' ');
    return text(kMagic, static_cast<char>(length % 256), static_cast<char>(length / 256), padded,
                '\n');
  }

 private:
  static constexpr std::string_view kMagic{"\x93NUMPY\x01\x00", 8};  // with the version, 1.0
  static constexpr Index kPreamble = 10;                             // and the dict's length
  static constexpr std::string_view kBeforeType = "{'descr': ";
  static constexpr std::string_view kBeforeShape = ", 'fortran_order': False, 'shape': (";

  std::string dict() const {
    return text(kBeforeType, dtype, kBeforeShape, join(shape), shape.rank() == 1 ? "," : "",
                "), }");
  }
};

/// Writes a new file, a row at a time. It appears on `commit`.
class NpyWriter {
 public:
  NpyWriter(const Path& path, std::string dtype, const Shape& row_shape = {})
      : file_(path), header_(NpyHeader::empty(std::move(dtype), row_shape)) {
    file_.write(header_.encode());
  }

  void add(const void* row, std::size_t bytes) {
    file_.write(row, bytes);
    header_.shape = header_.shape.with(0, header_.shape[0] + 1);
  }

  void commit() {
    file_.rewind();
    file_.write(header_.encode());
    file_.commit();
  }

 private:
  AtomicFile file_;
  NpyHeader header_;
};

/// Puts `data` after the first `kept` rows of a file, in place of any others. The header never
/// counts a row that is not on the disk, so the file is valid wherever this is stopped.
inline void append_npy_rows(const Path& path, Index kept, std::size_t row_bytes,
                            std::string_view data) {
  NpyHeader header = NpyHeader::read(InputFile(path));
  const auto write = [&](const char* mode, std::string_view bytes) {
    const os::File file = os::open(path, mode);
    require_io(file != nullptr &&
                   std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
                   os::sync(file.get()),
               "write", path);
  };
  const auto set_rows = [&](Index rows) {
    if (rows == header.shape[0]) return;
    header.shape = header.shape.with(0, rows);
    write("r+b", header.encode());
  };
  set_rows(kept);
  std::filesystem::resize_file(path, header.bytes + kept * row_bytes);
  if (!data.empty()) write("ab", data);
  set_rows(kept + static_cast<Index>(data.size() / row_bytes));
}

}  // namespace vit
