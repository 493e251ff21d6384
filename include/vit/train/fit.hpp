/// What `Trainer::fit` takes and gives.
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "vit/core/file.hpp"
#include "vit/train/evaluate.hpp"
#include "vit/train/metrics.hpp"
#include "vit/train/report.hpp"

namespace vit {

struct FitOptions {
  /// The folder for the checkpoint, the model and the report. If it is empty, nothing is saved.
  Path out{};
  /// Makes the run's folder a new numbered one inside `out`.
  bool numbered = false;
  /// Goes on from the checkpoint in `out`, or starts afresh if there is none yet.
  bool resume = false;
  /// A file that gets a line of JSON for each epoch.
  Path metrics{};
  /// Prints nothing.
  bool quiet = false;
  /// When this becomes true, as a signal handler may make it, the run saves a checkpoint and
  /// returns. One rank's flag stops them all.
  const std::atomic<bool>* stop = nullptr;
  /// Called after each epoch and its checkpoint, on every rank.
  std::function<void(const EpochMetrics&)> on_epoch{};
  /// Treats the test set as a validation set: prints balanced accuracy and each class's recall, and
  /// keeps the model of the `best_epoch` in `best/`.
  bool keep_best = false;
  /// More lines for the introduction and the report.
  Facts facts{};
};

struct FitResult {
  History history{};
  Path folder{};                     ///< where the run was saved, if it was
  bool finished = false;             ///< false if it was stopped
  std::optional<Evaluation> test{};  ///< of the finished model, if there is a test set
  std::string graph_obstacle{};      ///< why a GPU's step could not be recorded as a graph, if so
};

}  // namespace vit
