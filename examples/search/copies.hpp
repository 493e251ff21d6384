/// Duplicates as they are on the disk now. Users delete all but one of a group, so each of its rows
/// must be a file that is there, and another file than the rest.
#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "search.hpp"

namespace examples {

inline bool is_missing(const std::string& file) {
  std::error_code ignored;
  return !std::filesystem::exists(vit::path_of(file), ignored);
}

/// The rows of a group that only give another name to one of its files.
inline std::vector<vit::Index> second_names(const ImageIndex& index,
                                            const std::vector<Duplicate>& group) {
  using SizeAndTime = std::pair<std::uintmax_t, std::filesystem::file_time_type>;
  std::map<SizeAndTime, std::vector<vit::Path>> seen;  // so that few pairs are compared
  std::vector<vit::Index> rows;
  for (const Duplicate& member : group) {
    const vit::Path file = vit::path_of(index.file(member.row).path);
    std::error_code ignored;
    auto& alike = seen[{file_size(file, ignored), last_write_time(file, ignored)}];
    const auto is_same = [&](const vit::Path& other) { return equivalent(file, other, ignored); };
    if (std::any_of(alike.begin(), alike.end(), is_same)) {
      rows.push_back(member.row);
    } else {
      alike.push_back(file);
    }
  }
  return rows;
}

struct Copies {
  std::vector<std::vector<Duplicate>> groups{};
  vit::Index missing = 0;  ///< rows that were left out, since their files are not there
};

/// `find_duplicates`, without missing files and second names.
inline Copies find_copies(const ImageIndex& index, DuplicateRule rule,
                          vit::FunctionRef<void(vit::Index, vit::Index)> progress) {
  std::vector<bool> left_out(index.size());
  for (vit::Index row = 0; row < index.size(); ++row)
    left_out[row] = is_missing(index.file(row).path);
  Copies copies{.groups = find_duplicates(index, rule, left_out, progress),
                .missing = std::count(left_out.begin(), left_out.end(), true)};

  const std::vector<bool> missing = left_out;
  for (const auto& group : copies.groups) {
    for (const vit::Index row : second_names(index, group)) left_out[row] = true;
  }
  if (left_out != missing) copies.groups = find_duplicates(index, rule, left_out, progress);
  return copies;
}

}  // namespace examples
