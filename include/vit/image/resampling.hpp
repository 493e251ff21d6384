/// The weights of Pillow's resampling filters along one axis.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

#include "vit/core/named_enum.hpp"
#include "vit/core/parallel.hpp"

namespace vit {

enum class Filter : std::uint8_t { nearest, bilinear, bicubic, lanczos };
constexpr std::array<std::string_view, 4> names_of(Filter /*type*/) {
  return {"nearest", "bilinear", "bicubic", "lanczos"};
}

/// Keys's cubic. Pillow's `a` is -0.5, and that of PyTorch without antialiasing -0.75.
inline double cubic(double distance, double a) {
  const double x = std::abs(distance);
  if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

/// For each output, a run of inputs and their weights, which sum to 1.
class Taps {
 public:
  /// The outputs `wanted`, of a resize from `inputs` to `outputs`. A filter that shrinks widens.
  Taps(Index inputs, Index outputs, Range wanted, Filter filter)
      : Taps({0, inputs}, 1, outputs, wanted, filter) {}

  /// The same for the part `span` of an axis, whose inputs are each the mean of `factor` places.
  Taps(Range span, int factor, Index outputs, Range wanted, Filter filter) {
    const Index inputs = ceil_div(span.end, factor);
    const double start = static_cast<double>(span.begin) / factor;
    const double step = static_cast<double>(span.size()) / factor / static_cast<double>(outputs);
    if (filter == Filter::nearest) {
      double at = start + step / 2;  // summed, not multiplied, to round as Pillow does
      for (Index output = 0; output < wanted.end; ++output, at += step) {
        if (output >= wanted.begin) add(std::min(static_cast<Index>(at), inputs - 1), {1.0});
      }
      return;
    }
    const double width = std::max(step, 1.0);
    const double reach = width * (filter == Filter::bilinear  ? 1
                                  : filter == Filter::bicubic ? 2
                                                              : 3);
    std::vector<double> weights;
    for (Index output = wanted.begin; output < wanted.end; ++output) {
      const double centre = start + (static_cast<double>(output) + 0.5) * step;
      const Index first = std::max<Index>(rounded(centre - reach), 0);
      const Index end = std::min(rounded(centre + reach), inputs);
      weights.clear();
      for (Index input = first; input < end; ++input)
        weights.push_back(shape(filter, (static_cast<double>(input) - centre + 0.5) * (1 / width)));
      add(first, weights);
    }
  }

  /// PyTorch's bicubic without antialiasing: always four inputs, with the edges repeated.
  static Taps plain_bicubic(Index inputs, Index outputs) {
    Taps taps;
    for (Index output = 0; output < outputs; ++output) {
      const double centre = (static_cast<double>(output) + 0.5) * static_cast<double>(inputs) /
                                static_cast<double>(outputs) -
                            0.5;
      const auto below = static_cast<Index>(std::floor(centre));
      const auto clamped = [&](Index input) { return std::clamp<Index>(input, 0, inputs - 1); };
      const Index first = clamped(below - 1);
      std::vector<double> weights(clamped(below + 2) - first + 1);
      for (Index input = below - 1; input <= below + 2; ++input)
        weights[clamped(input) - first] += cubic(static_cast<double>(input) - centre, -0.75);
      taps.add(first, weights);
    }
    return taps;
  }

  struct Run {
    Index first;  ///< of the inputs
    Index count;
    Index offset;  ///< in `weights()`
  };

  const std::vector<Run>& runs() const { return runs_; }
  const std::vector<double>& weights() const { return weights_; }
  Range inputs() const { return {runs_.front().first, runs_.back().first + runs_.back().count}; }

 private:
  Taps() = default;

  static Index rounded(double x) { return static_cast<Index>(std::floor(x + 0.5)); }

  static double shape(Filter filter, double x) {
    if (filter == Filter::bilinear) return std::max(1 - std::abs(x), 0.0);
    if (filter == Filter::bicubic) return cubic(x, -0.5);
    const auto sinc = [](double turns) {
      return turns == 0 ? 1 : std::sin(turns * std::numbers::pi) / (turns * std::numbers::pi);
    };
    return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
  }

  void add(Index first, const std::vector<double>& weights) {
    runs_.push_back({first, std::ssize(weights), std::ssize(weights_)});
    double total = 0;
    for (const double weight : weights) total += weight;
    for (const double weight : weights) weights_.push_back(weight / total);
  }

  std::vector<Run> runs_;
  std::vector<double> weights_;
};

}  // namespace vit
