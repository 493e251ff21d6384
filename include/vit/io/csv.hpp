/// CSV files as spreadsheets save them. Link `vit::csv`.
#pragma once

#include "vit/io/table.hpp"

namespace vit {

inline constexpr std::uint64_t kMostCsvBytes = std::uint64_t{256} << 20;
inline constexpr Index kMostCsvCells = 20'000'000;

/// False if vit was built without libcsv, and the functions below only throw.
bool reads_csv();

/// From UTF-8, or UTF-16 with a byte-order mark. Cells end at commas, semicolons, tabs or bars,
/// whichever follows the file name in most rows. They are trimmed, and empty rows are left out.
Table parse_csv(std::string_view bytes, const Path& source);

inline Table read_csv(const Path& file) { return parse_csv(read_file(file, kMostCsvBytes), file); }

}  // namespace vit
