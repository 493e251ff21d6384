#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "vit/core/error.hpp"

namespace vit {

/// Accuracies are fractions. The training figures are averages over the epoch, as the model
/// changed.
struct EpochMetrics {
  int epoch = 0;  ///< from 1
  double train_loss = 0;
  double train_accuracy = 0;
  std::optional<double> test_loss{};
  std::optional<double> test_accuracy{};
  double seconds = 0;  ///< of training and batching; not of the test pass or the checkpoint
  std::optional<double> test_balanced_accuracy{};
};

using History = std::vector<EpochMetrics>;

/// The first with the highest balanced accuracy and, among those, the lowest test loss.
inline const EpochMetrics& best_epoch(const History& history) {
  const auto rank = [](const EpochMetrics& metrics) {
    return std::pair(metrics.test_balanced_accuracy.value_or(0), -metrics.test_loss.value_or(0));
  };
  require(!history.empty(), "best_epoch: the history is empty");
  return *std::max_element(history.begin(), history.end(),
                           [&](const auto& a, const auto& b) { return rank(a) < rank(b); });
}

}  // namespace vit
