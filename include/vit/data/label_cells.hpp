/// Reading a sheet's cells as classes, tags or numbers.
#pragma once

#include <cmath>
#include <map>

#include "vit/data/label_sheet.hpp"

namespace vit::detail {

inline std::optional<bool> read_flag(std::string_view cell) {
  static const Names yes{"1", "1.0", "1,0", "1.00", "1,00", "true", "yes", "x"};
  static const Names no{"0", "0.0", "0,0", "0.00", "0,00", "false", "no"};
  const std::string word = lower_case(std::string(cell));
  if (!yes.contains(word) && !no.contains(word)) return std::nullopt;
  return yes.contains(word);
}

inline constexpr const char* kTagSeparators = ",;|\n";

/// The parts of `cat; dog`, or of `['cat', 'dog']` as Python writes it.
inline Names split_list(std::string_view cell, const char* separators) {
  const auto without = [](std::string_view part, char open, char close) {
    const bool wrapped = part.size() > 1 && part.front() == open && part.back() == close;
    return wrapped ? part.substr(1, part.size() - 2) : part;
  };
  Names parts;
  for (cell = without(cell, '[', ']'); !cell.empty();) {
    const std::string_view part = cell.substr(0, cell.find_first_of(separators));
    cell.remove_prefix(std::min(part.size() + 1, cell.size()));
    parts.emplace(without(without(trimmed(part), '\'', '\''), '"', '"'));
  }
  parts.erase("");
  return parts;
}

/// The cells of the targets' columns. Each reader gives a result for each of the sheet's entries.
class LabelCells {
 public:
  struct Cell {
    const LabelSheet::Entry* entry;
    const LabelSheet::Column* column;

    std::string_view content() const { return (*entry->row)[column->index]; }
  };

  explicit LabelCells(const LabelSheet& labels) : sheet(labels) {
    require(std::ssize(sheet.entries) * std::ssize(sheet.columns) <= kMostCells, sheet.table.source,
            " has more than ", kMostCells, " cells");
    const auto is_error = [](std::string_view c) {
      return c == "#N/A" || (c.starts_with('#') && (c.ends_with('!') || c.ends_with('?')));
    };
    if (const auto cell = find(is_error)) refuse(*cell, "is a spreadsheet's error");
  }

  /// The first whose content passes the test.
  std::optional<Cell> find(FunctionRef<bool(std::string_view)> test) const {
    for (const LabelSheet::Entry& entry : sheet.entries) {
      for (const LabelSheet::Column& column : sheet.columns) {
        if (const Cell cell{&entry, &column}; test(cell.content())) return cell;
      }
    }
    return std::nullopt;
  }

  [[noreturn]] void refuse(const Cell& cell, const std::string& cause) const {
    fail(sheet.place(*cell.entry),
         cell.content().empty() ? "the empty cell" : in_quotes(cell.content()), " under ",
         in_quotes(cell.column->name), ' ', cause);
  }

  bool are_flags() const {
    return !find([](std::string_view cell) { return !cell.empty() && !read_flag(cell); });
  }

  /// From one column, or from a 0/1 column each.
  std::vector<Names> classes() const {
    const bool one_hot = sheet.columns.size() > 1;
    require(!one_hot || are_flags(), sheet.table.source,
            " must have one column of classes, not these: ", column_names());
    std::vector<Names> all = one_hot ? flagged() : std::vector<Names>{};
    for (std::size_t i = 0; i < sheet.entries.size(); ++i) {
      const Cell cell{&sheet.entries[i], sheet.columns.data()};
      if (!one_hot && cell.content().empty()) refuse(cell, "must name a class");
      if (!one_hot) all.push_back({std::string(cell.content())});
      if (all[i].size() != 1)
        fail(sheet.place(*cell.entry), "the image is in ", all[i].size(), " classes, not in one");
    }
    return all;
  }

  /// From a 0/1 column each, or from lists. Spaces separate tags only if nothing else does.
  std::vector<Names> tags() const {
    if (are_flags()) return flagged();
    if (!are_numbered_columns() ||
        (sheet.columns.size() > 1 && find([](auto cell) { return read_flag(cell).has_value(); }))) {
      if (const auto cell = find([](auto c) { return !c.empty() && !read_flag(c); }))
        refuse(*cell, "is not 0 or 1; of several columns, each must be one tag");
    }
    const bool by_spaces = sheet.columns.size() == 1 && !find([](std::string_view cell) {
                             return cell.find_first_of(kTagSeparators) != std::string_view::npos ||
                                    cell.starts_with('[');
                           }) &&
                           !repeats_a_file();
    std::vector<Names> all;
    for (const LabelSheet::Entry& entry : sheet.entries) {
      all.emplace_back();
      for (const LabelSheet::Column& column : sheet.columns)
        all.back().merge(
            split_list(Cell{&entry, &column}.content(), by_spaces ? " " : kTagSeparators));
    }
    return all;
  }

  /// [entry][column].
  std::vector<std::vector<float>> numbers() const {
    std::vector<std::vector<float>> all(sheet.entries.size());
    for (const LabelSheet::Column& column : sheet.columns) {
      std::vector<WrittenNumber> written;
      bool has_points = false;
      bool has_commas = false;
      for (const LabelSheet::Entry& entry : sheet.entries) {
        const WrittenNumber& number = written.emplace_back(Cell{&entry, &column}.content());
        if (!number.is_number()) refuse({&entry, &column}, "is not a number");
        has_points |= !number.with_comma;
        has_commas |= !number.with_point;
      }
      for (std::size_t i = 0; i < all.size(); ++i)
        all[i].push_back(choose({&sheet.entries[i], &column}, written[i], has_points, has_commas));
    }
    return all;
  }

  /// True if an image has several rows in one split, with different cells.
  bool repeats_a_file() const {
    std::map<std::pair<Split, std::string_view>, std::string_view> seen;
    return std::ranges::any_of(sheet.entries, [&](const LabelSheet::Entry& entry) {
      const std::string_view content = Cell{&entry, sheet.columns.data()}.content();
      return seen.try_emplace({entry.split, entry.file}, content).first->second != content;
    });
  }

  std::string column_names() const {
    Names names;
    for (const LabelSheet::Column& column : sheet.columns) names.insert(in_quotes(column.name));
    return some_of(names);
  }

  const LabelSheet& sheet;

 private:
  static constexpr Index kMostCells = 20'000'000;

  /// Such as "tag 1" and "tag 2", which make one list. A column of remarks must not join it.
  bool are_numbered_columns() const {
    Names stems;
    for (const LabelSheet::Column& column : sheet.columns)
      stems.insert(column.name.substr(0, column.name.find_last_not_of("0123456789 _") + 1));
    return stems.size() == 1;
  }

  /// An empty cell is 0 in a sheet that only ever marks the 1s. Beside 0s it may mean "not known".
  std::vector<Names> flagged() const {
    const auto empty = find([](std::string_view cell) { return cell.empty(); });
    if (empty && find([](std::string_view cell) { return read_flag(cell) == false; }))
      refuse(*empty, "must be 0 or 1");
    std::vector<Names> all;
    for (const LabelSheet::Entry& entry : sheet.entries) {
      all.emplace_back();
      for (const LabelSheet::Column& column : sheet.columns) {
        if (read_flag(Cell{&entry, &column}.content()) == true) all.back().insert(column.name);
      }
    }
    return all;
  }

  /// "1,234" is read as the rest of its column is. If that says nothing, "1.234" has a decimal
  /// point, except between semicolons, which are how countries with decimal commas save.
  float choose(const Cell& cell, const WrittenNumber& number, bool has_points,
               bool has_commas) const {
    const auto& [with_point, with_comma] = number;
    if (with_point && with_comma && with_point != with_comma && has_points == has_commas &&
        (has_commas || sheet.table.delimiter == ';' ||
         cell.content().find(',') != std::string_view::npos)) {
      refuse(cell, text("could be ", std::min(*with_point, *with_comma), " or ",
                        std::max(*with_point, *with_comma),
                        "; write it with no thousands separator, or with a fourth decimal"));
    }
    const double value = has_commas ? with_comma.value_or(with_point.value_or(0))
                                    : with_point.value_or(with_comma.value_or(0));
    if (std::abs(value) > 1e30) refuse(cell, "is beyond 1e30");
    return static_cast<float>(value);
  }
};

}  // namespace vit::detail
