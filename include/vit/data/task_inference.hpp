/// Which task a sheet's cells are for, where they leave no doubt.
#pragma once

#include "vit/data/label_cells.hpp"
#include "vit/data/labelled_images.hpp"

namespace vit::detail {

[[noreturn]] inline void refuse_to_guess(const LabelCells& cells, const LabelCells::Cell& cell,
                                         const std::string& doubt) {
  cells.refuse(cell, doubt +
                         "; if that is as meant, give the task (--task classification, "
                         "multi-label or regression)");
}

inline TaskKind infer_from_flags(const LabelCells& cells, const LabelCells::Cell& first) {
  if (cells.sheet.columns.size() == 1)
    refuse_to_guess(cells, first, "could be one of two classes, a tag or a number");
  if (std::ranges::all_of(cells.tags(), [](const Names& tags) { return tags.size() == 1; }))
    refuse_to_guess(cells, first, "could be a class or a tag, since each row marks one column");
  return TaskKind::multi_label;
}

inline TaskKind infer_from_numbers(const LabelCells& cells, const LabelCells::Cell& first) {
  std::vector<bool> has_fraction(cells.sheet.columns.size());
  for (const std::vector<float>& row : cells.numbers()) {
    for (std::size_t k = 0; k < row.size(); ++k)
      has_fraction[k] = has_fraction[k] || row[k] != std::trunc(row[k]);
  }
  const auto whole = std::find(has_fraction.begin(), has_fraction.end(), false);
  if (whole == has_fraction.end()) return TaskKind::regression;
  if (std::count(has_fraction.begin(), has_fraction.end(), true) > 0) {
    fail(cells.sheet.table.source, ": the column ",
         in_quotes(cells.sheet.columns[whole - has_fraction.begin()].name),
         " has only whole numbers, so could be a class or an id; remove it, or give --task "
         "regression");
  }
  const auto no_flag = cells.find([](std::string_view cell) { return !read_flag(cell); });
  refuse_to_guess(cells, no_flag.value_or(first),
                  "is whole like all the rest, so could be a class or a number");
}

/// "Cat" or "cat." beside "cat" is more often a slip than a class or a tag of its own.
inline void expect_one_spelling(const LabelCells& cells) {
  std::map<std::string, std::string> spellings;
  std::string other;
  const auto respelt = cells.find([&](std::string_view cell) {
    return std::ranges::any_of(split_list(cell, kTagSeparators), [&](const std::string& name) {
      const std::string key = lower_case(name.substr(0, name.find_last_not_of('.') + 1));
      other = spellings.try_emplace(key, name).first->second;
      return other != name;
    });
  });
  if (respelt) refuse_to_guess(cells, *respelt, "has another spelling of " + in_quotes(other));
}

/// "cat; dog" beside "cat" is a list. "tench, Tinca tinca" and "hot dog" may well be classes.
inline TaskKind infer_from_words(const LabelCells& cells) {
  Names distinct;
  cells.find([&](std::string_view cell) { return distinct.emplace(cell), false; });
  const auto find_list = [&](const char* separators, bool with_a_part_alone) {
    return cells.find([&](std::string_view cell) {
      const Names parts = split_list(cell, separators);
      const auto is_alone = [&](const std::string& part) { return distinct.contains(part); };
      return parts.size() > 1 && (!with_a_part_alone || std::ranges::any_of(parts, is_alone));
    });
  };
  const char* class_or_list = "could be one class or a list of tags";
  expect_one_spelling(cells);
  if (find_list(kTagSeparators, true)) return TaskKind::multi_label;
  if (const auto cell = find_list(kTagSeparators, false))
    refuse_to_guess(cells, *cell, class_or_list);
  Names words;
  for (const std::string& cell : distinct) words.merge(split_list(cell, " "));
  if (const auto cell = find_list(" ", words.size() >= distinct.size()))
    refuse_to_guess(cells, *cell, class_or_list);

  static const Names placeholders{"n/a", "na", "nan", "null", "-", "?"};
  if (const auto cell =
          cells.find([](auto c) { return placeholders.contains(lower_case(std::string(c))); }))
    refuse_to_guess(cells, *cell, "could be a class or a missing label");
  return TaskKind::classification;
}

inline TaskKind infer_task(const LabelCells& cells) {
  const LabelCells::Cell first{cells.sheet.entries.data(), cells.sheet.columns.data()};
  if (cells.are_flags()) return infer_from_flags(cells, first);

  const auto is_number = [](std::string_view cell) { return WrittenNumber(cell).is_number(); };
  const auto word = cells.find([&](std::string_view c) { return !c.empty() && !is_number(c); });
  if (!word) return infer_from_numbers(cells, first);
  if (cells.sheet.columns.size() > 1)
    refuse_to_guess(cells, *word,
                    "is no number: correct it, or remove its column if that is no target");
  if (cells.find(is_number)) refuse_to_guess(cells, *word, "is no number, but other cells are");

  // Such as "12 kg", "5%", "$3", a date, or a list of the tags' numbers.
  const auto is_no_amount = [](std::string_view cell) {
    const auto is_letter = [](unsigned char letter) { return std::isalpha(letter) != 0; };
    const std::size_t digit = cell.find_first_of("0123456789");
    return !cell.empty() && (digit == std::string_view::npos ||
                             std::ranges::any_of(cell.substr(0, digit), is_letter));
  };
  if (!cells.find(is_no_amount))
    refuse_to_guess(cells, *word, "could be a class, or a number with a unit that must go");
  return infer_from_words(cells);
}

}  // namespace vit::detail
