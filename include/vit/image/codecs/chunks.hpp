/// The parts of JPEG, PNG and GIF files.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

namespace vit::detail {

/// Bytes that may be cut short or damaged: whatever lies past their end reads as nothing, or 0.
struct Bytes {
  std::string_view all;
  bool big_endian = true;

  std::string_view part(std::uint64_t at, std::uint64_t count = std::string_view::npos) const {
    return all.substr(std::min<std::uint64_t>(at, all.size()), count);
  }

  std::uint64_t number(std::uint64_t at, std::size_t count) const {
    const std::string_view digits = part(at, count);
    std::uint64_t value = 0;
    for (std::size_t i = 0; digits.size() == count && i < count; ++i)
      value = value << 8 | static_cast<unsigned char>(digits[big_endian ? i : count - 1 - i]);
    return value;
  }
};

/// Calls `visit(marker, content)` for each segment of a JPEG file that comes before the pixels.
/// False if no pixels come.
template <class Visit>
bool for_each_jpeg_segment(std::string_view file, const Visit& visit) {
  constexpr std::uint64_t kStartOfScan = 0xda;
  const Bytes bytes{file};
  for (std::uint64_t at = 2; at + 4 <= file.size();) {
    const std::uint64_t marker = bytes.number(at + 1, 1);
    if (bytes.number(at, 1) != 0xff || marker == 0xff) {  // padding
      ++at;
      continue;
    }
    const std::uint64_t length = bytes.number(at + 2, 2);
    if (marker == kStartOfScan || length < 2) return marker == kStartOfScan;
    visit(marker, bytes.part(at + 4, length - 2));
    at += 2 + length;
  }
  return false;
}

/// Calls `visit(type and content, checksum)` for each chunk of a PNG file.
template <class Visit>
void for_each_png_chunk(std::string_view file, const Visit& visit) {
  const Bytes bytes{file};
  for (std::uint64_t at = 8; at + 12 + bytes.number(at, 4) <= file.size();) {
    const std::uint64_t length = bytes.number(at, 4);
    if (bytes.part(at + 4, 4) == "IEND") return;
    visit(bytes.part(at + 4, 4 + length), bytes.number(at + 8 + length, 4));
    at += 12 + length;
  }
}

/// A GIF whose first frame has no transparency. stb would leave such pixels black, not in their
/// colour.
inline std::string opaque_gif(std::string_view file) {
  const Bytes bytes{file};
  const std::uint64_t flags = bytes.number(10, 1);
  std::string opaque(file);
  for (std::uint64_t at = 13 + (flags >= 128 ? 6 << (flags & 7) : 0); bytes.number(at, 1) == '!';
       ++at) {
    if (bytes.number(at + 1, 3) >> 8 == 0xf904) opaque[at + 3] &= ~1;  // the graphic control
    for (at += 2; bytes.number(at, 1) != 0;) at += 1 + bytes.number(at, 1);
  }
  return opaque;
}

}  // namespace vit::detail
