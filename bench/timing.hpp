/// What the benchmarks share: timing, and rows that print as a table or as JSON.
#pragma once

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <string>
#include <vector>

#include <vit/vit.hpp>

namespace bench {

using vit::Index;
using vit::Tensor;

struct Timing {
  double median_ms;
  double least_ms;
  double most_ms;

  /// Half the range, as a share of the median.
  double spread() const { return (most_ms - least_ms) / 2 / median_ms; }
};

/// Warms up, then takes samples for about `seconds`: at least 3. A sample of quick work is several
/// calls, so that a GPU's queue stays full.
inline Timing measure(vit::Device device, double seconds, vit::FunctionRef<void()> work) {
  const auto milliseconds_each = [&](int calls) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) work();
    device.synchronize();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
               .count() /
           calls;
  };
  double once = milliseconds_each(1);
  for (double warm = once; warm < 150 * seconds; warm += once) once = milliseconds_each(1);
  const double sample_ms = device.is_host() ? 10 : std::min(200.0, 1000 * seconds / 3);
  const int calls = static_cast<int>(std::clamp(sample_ms / once, 1.0, 1000.0));
  std::vector<double> times;
  for (double spent = 0; times.size() < 3 || spent < 1000 * seconds; spent += calls * times.back())
    times.push_back(milliseconds_each(calls));
  std::sort(times.begin(), times.end());
  return {(times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2, times.front(),
          times.back()};
}

/// The most tensor memory in use during `work`, with what was in use before it.
inline std::size_t peak_bytes(vit::Device device, vit::FunctionRef<void()> work) {
  device.reset_peak_memory();
  work();
  return device.memory_stats().peak_live_bytes;
}

/// The largest difference, as a share of the largest expected value. It is NaN if either has one.
inline double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0;
  double largest = 1e-30;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double difference = std::abs(actual.at(i) - expected[i]);
    if (std::isnan(difference)) return difference;
    error = std::max(error, difference);
    largest = std::max(largest, std::abs(1.0 * expected[i]));
  }
  return error / largest;
}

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
