#pragma once

#include <string>
#include <utility>
#include <vector>

#include "vit/core/shape.hpp"
#include "vit/io/file.hpp"

namespace vit {

/// A spreadsheet's cells as UTF-8 text, such as `read_csv` gives.
struct Table {
  struct Row {
    Index number = 0;  ///< as a spreadsheet shows it, from 1
    std::vector<std::string> cells{};

    /// Empty past the row's end.
    std::string_view operator[](std::size_t column) const {
      return column < cells.size() ? std::string_view(cells[column]) : std::string_view();
    }
  };

  Path source{};
  std::vector<Row> rows{};
  char delimiter = ',';

  /// The start of a message.
  std::string place(Index row_number) const { return text(source, ", row ", row_number, ": "); }
};

namespace detail {

/// Without the white space around it, which may be of the no-break or the zero-width kind.
inline std::string_view trimmed(std::string_view cell) {
  for (std::size_t before = 0; std::exchange(before, cell.size()) != cell.size();) {
    for (const std::string_view space :
         {" ", "\t", "\r", "\n", "\xc2\xa0", "\xe2\x80\x8b", "\xef\xbb\xbf"}) {
      if (cell.starts_with(space)) cell.remove_prefix(space.size());
      if (cell.ends_with(space)) cell.remove_suffix(space.size());
    }
  }
  return cell;
}

/// For a message, which should stay short whatever the cell holds.
inline std::string in_quotes(std::string_view cell) {
  std::size_t shown = std::min<std::size_t>(cell.size(), 80);
  while (shown < cell.size() && shown > 0 && (cell[shown] & 0xc0) == 0x80) --shown;
  return text('"', cell.substr(0, shown), shown < cell.size() ? "...\"" : "\"");
}

}  // namespace detail

}  // namespace vit
