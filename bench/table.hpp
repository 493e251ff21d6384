/// Rows that print as a table or as JSON.
#pragma once

#include <iomanip>
#include <iostream>
#include <string>
#include <vector>

#include "timing.hpp"

namespace bench {

struct Cell {
  std::string key;  ///< in JSON
  std::string json;
  std::string heading;  ///< in the table; empty to leave it out
  std::string shown;
};

inline Cell word(const std::string& key, const std::string& value,
                 const std::string& heading = "") {
  return {key, vit::json_string(value), heading, value};
}

inline Cell count(const std::string& key, Index value, const std::string& heading = "") {
  return {key, vit::text(value), heading, vit::text(value)};
}

inline Cell number(const std::string& key, double value, const std::string& heading = "",
                   int places = 2) {
  return {key, vit::text(value), heading, vit::decimals(value, places)};
}

inline Cell spread(const std::string& key, const Timing& timing) {
  return {key, vit::text(timing.spread()), "spread", vit::percent(timing.spread(), 0)};
}

inline Cell memory(std::size_t bytes) {
  return {"peak_bytes", vit::text(bytes), "peak MB",
          vit::decimals(static_cast<double>(bytes) / 1e6, 1)};
}

inline Cell error(double value) {
  return {"max_error", vit::text(value), "error",
          vit::text(std::scientific, std::setprecision(0), value)};
}

class Table {
 public:
  Table(bool json, vit::Device device, vit::DType precision)
      : json_(json),
        setting_{word("device", device.description()), word("precision", vit::text(precision)),
                 count("threads", vit::num_threads())} {}

  void say(const std::string& line) {
    if (!json_) std::cout << line << std::endl;
    has_headings_ = false;
  }

  void introduce(const std::string& work) {
    say(vit::text(work, "\non ", setting_[0].shown, ", ", setting_[1].shown, ", ",
                  setting_[2].shown, " threads\n"));
  }

  void add(std::vector<Cell> row) {
    if (json_) {
      row.insert(row.end(), setting_.begin(), setting_.end());
      for (const Cell& cell : row)
        std::cout << (&cell == row.data() ? "{\"" : ", \"") << cell.key << "\": " << cell.json;
      std::cout << '}' << std::endl;
      return;
    }
    if (!std::exchange(has_headings_, true)) print(row, &Cell::heading);
    print(row, &Cell::shown);
  }

 private:
  static void print(const std::vector<Cell>& row, std::string Cell::*part) {
    for (const Cell& cell : row) {
      if (cell.heading.empty()) continue;
      const int width = std::max(static_cast<int>(cell.heading.size()) + 2, 7);
      std::cout << (&cell == row.data() ? std::left : std::right) << std::setw(width) << cell.*part
                << ' ';
    }
    std::cout << std::endl;
  }

  bool json_;
  std::vector<Cell> setting_;
  bool has_headings_ = false;
};

}  // namespace bench
