/// Measuring time, memory and error.
#pragma once

#include <algorithm>
#include <chrono>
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

}  // namespace bench
