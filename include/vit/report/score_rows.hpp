#pragma once

#include <iomanip>
#include <string>
#include <vector>

#include "vit/report/html.hpp"

namespace vit::detail {

/// A table with a row for each of a model's outputs, for the terminal and for the report.
struct ScoreRows {
  struct Row {
    std::string name;
    std::vector<std::string> figures;
  };

  std::vector<Row> rows;  ///< the headings first

  /// The names come last, since they may be of any width.
  std::string as_text() const {
    std::vector<std::size_t> widths(rows.front().figures.size());
    for (const Row& row : rows) {
      for (std::size_t i = 0; i < widths.size(); ++i)
        widths[i] = std::max(widths[i], row.figures[i].size());
    }
    std::string out;
    for (const Row& row : rows) {
      for (std::size_t i = 0; i < widths.size(); ++i)
        out += text(std::setw(static_cast<int>(widths[i]) + 2), row.figures[i]);
      out += text("  ", printable(row.name), '\n');
    }
    return out;
  }

  std::string as_html() const {
    std::string out = "<div class='wide'><table>";
    for (const Row& row : rows) {
      const char* cell = &row == rows.data() ? "th>" : "td>";
      out += text("<tr><th>", html::escape(row.name), "</th>");
      for (const std::string& figure : row.figures) out += text('<', cell, figure, "</", cell);
      out += "</tr>\n";
    }
    return out + "</table></div>\n";
  }
};

/// More charts than this would make a page that nobody reads.
inline constexpr std::size_t kMostCharts = 24;

}  // namespace vit::detail
