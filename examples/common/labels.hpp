/// The labels of a zero-shot classifier, from a text file or from flags.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <vit/io/file.hpp>

namespace examples {

namespace detail {

inline constexpr std::size_t kMostLabelBytes = 16 << 20;

// A path is the standard library's one converter between encodings that is not deprecated.

inline bool is_utf8_text(std::string_view bytes) {
  try {
    return vit::path_of(bytes).u16string().find(u'\0') == std::u16string::npos;
  } catch (const std::exception&) {
    return false;
  }
}

/// From bytes that start with a byte order mark.
inline std::string from_utf16(std::string_view bytes, const vit::Path& source) {
  const int low = bytes[0] == '\xff' ? 0 : 1;
  std::u16string units;
  for (std::size_t i = 0; i + 1 < bytes.size(); i += 2) {
    units += static_cast<char16_t>(static_cast<std::uint8_t>(bytes[i + low]) +
                                   256 * static_cast<std::uint8_t>(bytes[i + 1 - low]));
  }
  vit::require(bytes.size() % 2 == 0, source, " is cut short");
  try {
    const std::u8string letters = vit::Path(units).u8string();
    return {letters.begin(), letters.end()};
  } catch (const std::exception&) {
    vit::fail(source, " is not valid UTF-16");
  }
}

/// Without spaces, no-break spaces and byte order marks at either end.
inline std::string_view trimmed(std::string_view line) {
  for (std::size_t before = 0; before != line.size();) {
    before = line.size();
    for (const std::string_view blank : {" ", "\t", "\xc2\xa0", "\xef\xbb\xbf"}) {
      if (line.starts_with(blank)) line.remove_prefix(blank.size());
      if (line.ends_with(blank)) line.remove_suffix(blank.size());
    }
  }
  return line;
}

}  // namespace detail

/// In their order, without blank ones and repeats. A repeat would halve its label's probability.
inline std::vector<std::string> distinct_labels(const std::vector<std::string>& given) {
  std::vector<std::string> labels;
  std::set<std::string_view> seen{""};
  for (const std::string& each : given) {
    const std::string_view label = detail::trimmed(each);
    if (seen.insert(label).second) labels.emplace_back(label);
  }
  return labels;
}

/// A label a line, in UTF-8, or in UTF-16 with a byte order mark.
inline std::vector<std::string> read_labels(const vit::InputFile& file) {
  std::string content = file.read_all(detail::kMostLabelBytes);
  if (content.starts_with("\xff\xfe") || content.starts_with("\xfe\xff"))
    content = detail::from_utf16(content, file.path());
  std::vector<std::string> lines;
  for (std::size_t at = 0, number = 1; at < content.size(); ++number) {
    const std::size_t end = std::min(content.find_first_of("\r\n", at), content.size());
    const std::string_view line = std::string_view(content).substr(at, end - at);
    vit::require(detail::is_utf8_text(line), file.path(), ": line ", number,
                 " is not UTF-8 text; save the file as UTF-8");
    if (!line.empty()) lines.emplace_back(line);
    at = end + (content.compare(end, 2, "\r\n") == 0 ? 2 : 1);
  }
  std::vector<std::string> labels = distinct_labels(lines);
  vit::require(!labels.empty(), file.path(), " has no labels");
  return labels;
}

/// The same from a file or from a pipe, which has no size to ask for.
inline std::vector<std::string> read_labels(const vit::Path& path) {
  const vit::os::File file = vit::os::open(path, "rb");
  vit::require_io(file != nullptr, "read", path);
  std::string bytes(detail::kMostLabelBytes + 1, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  vit::require_io(std::ferror(file.get()) == 0, "read", path);
  vit::require(bytes.size() <= detail::kMostLabelBytes, path, " is too long; the limit is ",
               detail::kMostLabelBytes, " bytes");
  return read_labels(vit::InputFile(path, bytes));
}

}  // namespace examples
