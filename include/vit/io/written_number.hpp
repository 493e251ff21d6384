/// Numbers as spreadsheets write them, in any country.
#pragma once

#include <algorithm>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

namespace vit::detail {

/// "1,234.5", "-1 234,5" or "1e3", with `mark` as the decimal mark. Nothing if it is not a number
/// that way: whatever else stands between digits must make groups of three.
inline std::optional<double> read_number(std::string_view cell, char mark) {
  const auto take = [&](std::initializer_list<std::string_view> choices) {
    const auto* found = std::ranges::find_if(choices, [&](auto c) { return cell.starts_with(c); });
    if (found != choices.end()) cell.remove_prefix(found->size());
    return found != choices.end();
  };
  std::string plain;
  const auto take_digits = [&] {
    const std::size_t count = std::min(cell.find_first_not_of("0123456789"), cell.size());
    plain += cell.substr(0, count);
    cell.remove_prefix(count);
    return count;
  };

  if (!take({"+"}) && take({"-", "\xe2\x88\x92"})) plain += '-';
  const bool starts_with_zero = cell.starts_with('0');
  const std::size_t leading = take_digits();
  while (take({mark == '.' ? "," : ".", " ", "'", "\xc2\xa0", "\xe2\x80\xaf", "\xe2\x80\x99"})) {
    if (starts_with_zero || leading == 0 || leading > 3 || take_digits() != 3) return std::nullopt;
  }
  plain += '.';
  if (leading + (take({{&mark, 1}}) ? take_digits() : 0) == 0) return std::nullopt;
  if (take({"e", "E"})) {
    plain += !take({"+"}) && take({"-"}) ? "e-" : "e";
    if (take_digits() == 0) return std::nullopt;
  }
  if (!cell.empty()) return std::nullopt;

  std::istringstream in(plain);
  in.imbue(std::locale::classic());
  double value = 0;
  return in >> value ? std::optional(value) : std::nullopt;
}

/// Both readings of a cell. They differ for "1,234".
struct WrittenNumber {
  explicit WrittenNumber(std::string_view cell)
      : with_point(read_number(cell, '.')), with_comma(read_number(cell, ',')) {}

  bool is_number() const { return with_point || with_comma; }

  std::optional<double> with_point;
  std::optional<double> with_comma;
};

}  // namespace vit::detail
