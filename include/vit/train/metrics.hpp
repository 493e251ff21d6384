#pragma once

#include <optional>
#include <vector>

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
};

using History = std::vector<EpochMetrics>;

}  // namespace vit
