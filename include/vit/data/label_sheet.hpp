/// Finding the header, the files, the splits and the targets' columns in a table of labels.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "vit/data/image_layout.hpp"
#include "vit/io/table.hpp"
#include "vit/io/written_number.hpp"

namespace vit::detail {

enum class Split : std::uint8_t { train, validation, test };

inline std::optional<Split> split_named(std::string_view cell) {
  const std::string name = lower_case(std::string(cell));
  if (kTrainingNames.contains(name)) return Split::train;
  if (kValidationNames.contains(name)) return Split::validation;
  if (kTestNames.contains(name)) return Split::test;
  return std::nullopt;
}

/// A table's rows that name an image. The table must outlive it.
class LabelSheet {
 public:
  struct Entry {
    const Table::Row* row;
    std::string file;  ///< with forward slashes
    Split split = Split::train;
  };

  struct Column {
    std::size_t index;
    std::string name;
  };

  LabelSheet(const Table& cells, Skipped& skipped) : table(cells) {
    auto first = std::ranges::find_if(table.rows, [&](const Table::Row& row) {
      const auto file = std::ranges::find_if(row.cells, [&](auto& c) { return names_image(c); });
      file_column_ = file - row.cells.begin();
      return file != row.cells.end() && row.cells.size() > file_column_ + 1;
    });
    if (first == table.rows.end()) refuse_layout();
    // Images with no tag have no later cell, and may come before that row.
    first = std::find_if(table.rows.begin(), first, [&](const Table::Row& row) {
      return row.cells.size() > file_column_ && names_image(row.cells[file_column_]);
    });
    for (const Table::Row& row : std::span(first, table.rows.end())) add_entry(row);
    find_header({table.rows.begin(), first});
    note_other_rows(header_ != nullptr ? *header_ : *first, skipped);
    find_columns();
    take_split_column();
    require(!columns.empty(), table.source, " has files and splits, but no column of labels");
  }

  Path path(const Entry& entry) const { return table.source.parent_path() / path_of(entry.file); }
  std::string place(const Entry& entry) const { return table.place(entry.row->number); }
  bool has(Split split) const { return std::ranges::count(entries, split, &Entry::split) > 0; }

  const Table& table;
  std::vector<Entry> entries;
  std::vector<Column> columns;  ///< of the targets

 private:
  static std::string with_slashes(std::string_view cell) {
    std::string name(cell);
    std::ranges::replace(name, '\\', '/');
    return utf8(path_of(name).lexically_normal());
  }

  bool names_image(std::string_view cell) const {
    return !cell.empty() && is_image_file(table.source.parent_path() / path_of(with_slashes(cell)));
  }

  [[noreturn]] void refuse_layout() const {
    for (const Table::Row& row : table.rows) {
      if (row.cells.empty() || !names_image(row.cells.back())) continue;
      fail(table.place(row.number), "no label follows ", in_quotes(row.cells.back()),
           " or any other image; the file must be in the first column, and its label after it");
    }
    fail(table.source,
         " has no row with an image's file name and its extension, such as cats/1.jpg");
  }

  void add_entry(const Table::Row& row) {
    if (names_image(row[file_column_])) entries.push_back({&row, with_slashes(row[file_column_])});
  }

  bool is_filled(std::size_t column) const {
    return std::ranges::any_of(entries, [&](const Entry& e) { return !(*e.row)[column].empty(); });
  }

  /// The fullest of the rows above the images, and of several the last. The others are titles.
  /// Below a header, a row with a number is an image's whose name is mistyped.
  void find_header(std::span<const Table::Row> above) {
    Index most = 1;
    for (const Table::Row& row : above) {
      if (row.cells.size() <= file_column_ + 1) continue;
      const auto names = std::span(row.cells).subspan(file_column_);
      const Index filled = std::ssize(names) - std::ranges::count(names, std::string());
      const auto is_number = [](const std::string& c) { return WrittenNumber(c).is_number(); };
      if (filled < most || (filled == most && header_ && std::ranges::any_of(names, is_number)))
        continue;
      most = filled;
      header_ = &row;
    }
  }

  /// Such as totals and remarks. Where two files were joined, the header comes again.
  void note_other_rows(const Table::Row& top, Skipped& skipped) const {
    auto next = entries.begin();
    for (const Table::Row& row : std::span(&top, table.rows.data() + table.rows.size())) {
      if (next != entries.end() && next->row == &row) {
        ++next;
      } else if (row.cells != top.cells) {
        skipped.unreadable.push_back(text(table.place(row.number), in_quotes(row[file_column_]),
                                          " is not the name of an image file"));
      }
    }
  }

  void find_columns() {
    // pandas and R write the rows' numbers first, with no name.
    for (std::size_t column = 0; column < file_column_; ++column) {
      require(!is_filled(column) || (header_ != nullptr && (*header_)[column].empty()),
              place(entries.front()), "the file must be in the first column, not in column ",
              file_column_ + 1);
    }
    std::vector<const Entry*> first_to_fill;
    for (const Entry& entry : entries) {
      const std::vector<std::string>& cells = entry.row->cells;
      first_to_fill.resize(std::max(first_to_fill.size(), cells.size()));
      for (std::size_t column = file_column_ + 1; column < cells.size(); ++column) {
        if (!cells[column].empty() && !first_to_fill[column]) first_to_fill[column] = &entry;
      }
    }
    Names taken;
    for (std::size_t column = 0; column < first_to_fill.size(); ++column) {
      const Entry* entry = first_to_fill[column];
      if (entry == nullptr) continue;
      const std::string name(header_ ? (*header_)[column] : text("target ", columns.size() + 1));
      if (name.empty()) {
        fail(place(*entry), in_quotes((*entry->row)[column]), " is in column ", column + 1,
             ", which has no name in row ", header_->number, "; a cell that holds ",
             in_quotes({&table.delimiter, 1}), " must be in quotes");
      }
      if (!taken.insert(name).second)
        fail(table.place(header_->number), "two columns are named ", in_quotes(name));
      columns.push_back({column, name});
    }
  }

  /// With no header it is known by its cells. A lone column is the label: "train" is a vehicle.
  void take_split_column() {
    const auto found = std::ranges::find_if(columns, [&](const Column& column) {
      if (header_ != nullptr) return lower_case(column.name) == "split";
      return columns.size() > 1 && std::ranges::all_of(entries, [&](const Entry& entry) {
               return split_named((*entry.row)[column.index]).has_value();
             });
    });
    if (found == columns.end()) return;
    for (Entry& entry : entries) {
      const std::string_view cell = (*entry.row)[found->index];
      const std::optional<Split> split = split_named(cell);
      if (!split) fail(place(entry), "the split is ", in_quotes(cell), ", not train, val or test");
      entry.split = *split;
    }
    columns.erase(found);
    for (std::size_t i = 0; header_ == nullptr && i < columns.size(); ++i)
      columns[i].name = text("target ", i + 1);
  }

  std::size_t file_column_ = 0;
  const Table::Row* header_ = nullptr;
};

}  // namespace vit::detail
