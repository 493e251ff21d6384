/// The metrics of tags and of regression, as scikit-learn defines them.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "vit/report/metrics.hpp"

namespace vit {

/// The indices of the values, the largest first.
template <class Value>
std::vector<Index> descending_order(const std::vector<Value>& values) {
  std::vector<Index> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](Index a, Index b) {
    return std::isnan(values[a]) ? !std::isnan(values[b]) : values[a] > values[b];
  });
  return order;
}

inline double mean_of(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

/// How one tag fared. A target above 0.5 has the tag.
struct TagScore {
  explicit TagScore(const OutputValues& tag) {
    ClassScore so_far{.samples =
                          std::ranges::count_if(tag.actual, [](float y) { return y > 0.5F; })};
    at_half = so_far;
    const std::vector<Index> order = descending_order(tag.predicted);
    for (std::size_t i = 0; i < order.size(); ++i) {
      const float logit = tag.predicted[order[i]];
      ++so_far.predictions;
      so_far.correct += tag.actual[order[i]] > 0.5F ? 1 : 0;
      if (logit > 0) at_half = so_far;
      if (i + 1 < order.size() && tag.predicted[order[i + 1]] == logit) continue;  // one threshold
      const double gain = so_far.recall() - (curve.empty() ? 0 : curve.back().recall());
      if (gain == 0) continue;
      average_precision += gain * so_far.precision();
      curve.push_back(so_far);
    }
  }

  double average_precision = 0;   ///< 0 if no sample has the tag
  ClassScore at_half;             ///< of giving the tag where its probability is above 0.5
  std::vector<ClassScore> curve;  ///< at each threshold that raises the recall
};

/// How one target of a regression fared, in its own units.
struct ValueScore {
  explicit ValueScore(const OutputValues& values) {
    const double mean = mean_of(values.actual);
    double squares = 0;
    double spread = 0;
    for (std::size_t i = 0; i < values.actual.size(); ++i) {
      const double error = double{values.predicted[i]} - values.actual[i];
      mae += std::abs(error) / static_cast<double>(values.actual.size());
      squares += error * error;
      spread += (values.actual[i] - mean) * (values.actual[i] - mean);
    }
    r2 = squares == 0 ? 1 : spread == 0 ? 0 : 1 - squares / spread;
  }

  /// Of always answering `guess`.
  ValueScore(const std::vector<float>& actual, double guess)
      : ValueScore({"", std::vector(actual.size(), static_cast<float>(guess)), actual}) {}

  double mae = 0;
  double r2 = 0;  ///< if the actual values are all the same, 1 for no error and otherwise 0
};

}  // namespace vit
