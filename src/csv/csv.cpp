// vit::csv: libcsv splits the cells, and this finds out what to tell it.

#include "vit/io/csv.hpp"

#include <map>
#include <memory>

#include <csv.h>

#include "vit/io/json_text.hpp"

namespace vit {
namespace {

constexpr std::string_view kDelimiters = ",;\t|";

std::string as_utf8(std::string_view bytes, const Path& source) {
  const bool little_endian = bytes.starts_with("\xff\xfe");
  if (!little_endian && !bytes.starts_with("\xfe\xff"))
    return std::string(bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0));
  require(bytes.size() % 2 == 0, source, " is cut short: it ends inside a UTF-16 character");
  const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(bytes[at]); };
  const std::size_t high = little_endian ? 1 : 0;
  std::u16string units;
  for (std::size_t at = 2; at < bytes.size(); at += 2)
    units += static_cast<char16_t>(byte(at + high) << 8 | byte(at + 1 - high));
  try {
    const std::u8string letters = Path(units).u8string();
    return {letters.begin(), letters.end()};
  } catch (const std::runtime_error&) {
    fail(source, " is not valid UTF-16; save it as CSV UTF-8");
  }
}

/// Counting would not do: `a.jpg;1,5` and `a.jpg,cat;dog` both have one of each. So each line votes
/// for the delimiter after its first full stop, or else for its first.
char find_delimiter(std::string_view content) {
  if (content.starts_with("sep=") && content.size() > 4) return content[4];  // Excel's own hint
  std::map<char, Index> votes{{',', 0}};
  while (!content.empty()) {
    const std::string_view line = content.substr(0, content.find_first_of("\r\n"));
    content.remove_prefix(std::min(line.size() + 1, content.size()));
    std::size_t at = line.find_first_of(kDelimiters, line.find('.'));
    if (at == std::string_view::npos) at = line.find_first_of(kDelimiters);
    if (at != std::string_view::npos) ++votes[line[at]];
  }
  return std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
}

/// What libcsv calls back.
struct Collector {
  Table table;
  Table::Row row{1};
  bool after_carriage_return = false;

  static void add_cell(void* bytes, std::size_t size, void* self) {
    const std::string_view cell(static_cast<const char*>(bytes), size);
    static_cast<Collector*>(self)->row.cells.emplace_back(detail::trimmed(cell));
  }

  static void end_row(int terminator, void* self) {
    auto& [table, row, after_carriage_return] = *static_cast<Collector*>(self);
    const bool ended_already = after_carriage_return && terminator == '\n' && row.cells.empty();
    after_carriage_return = terminator == '\r';
    if (ended_already) return;
    while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
    Table::Row whole = std::exchange(row, {row.number + 1});
    if (!whole.cells.empty()) table.rows.push_back(std::move(whole));
  }
};

void expect_utf8(const Table& table) {
  for (const Table::Row& row : table.rows) {
    for (const std::string& cell : row.cells) {
      if (std::ranges::any_of(cell, [](unsigned char letter) { return letter >= 0x80; }) &&
          json_string(cell).find("\xef\xbf\xbd") != std::string::npos)
        fail(table.place(row.number), "the text is not UTF-8; save the file as CSV UTF-8");
    }
  }
}

}  // namespace

bool reads_csv() { return true; }

Table parse_csv(std::string_view bytes, const Path& source) {
  const std::string content = as_utf8(bytes, source);
  require(content.find('\0') == std::string::npos, source,
          " is not a CSV file: it has zero bytes, as a workbook does; save it as CSV UTF-8");
  const char delimiter = find_delimiter(content);
  require(std::ranges::count(content, delimiter) +
                  std::max(std::ranges::count(content, '\n'), std::ranges::count(content, '\r')) <=
              kMostCsvCells,
          source, " has more than ", kMostCsvCells, " cells");

  csv_parser parser{};
  csv_init(&parser, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL);
  const std::unique_ptr<csv_parser, void (*)(csv_parser*)> owner(&parser, csv_free);
  csv_set_delim(&parser, delimiter);
  csv_set_blk_size(&parser, content.size() + 1);  // so that a long cell is not grown bit by bit
  Collector all{{.source = source, .delimiter = delimiter}};
  const bool parsed = csv_parse(&parser, content.data(), content.size(), Collector::add_cell,
                                Collector::end_row, &all) == content.size() &&
                      csv_fini(&parser, Collector::add_cell, Collector::end_row, &all) == 0;
  require(parsed, all.table.place(all.row.number),
          "a quotation mark is out of place or never closed; put the cell in quotes, and double "
          "any inside it");
  expect_utf8(all.table);
  return std::move(all.table);
}

}  // namespace vit
