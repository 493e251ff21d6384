#pragma once

/// What `Trainer::fit` takes and gives.

#include <atomic>
#include <functional>
#include <optional>

#include "vit/report/report.hpp"

namespace vit {

using Settings = std::map<std::string, double>;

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
  /// Called after each epoch and its checkpoint, on every rank. It may freeze, unfreeze and write
  /// to parameters. If the process dies before the next checkpoint, resuming calls it again.
  /// With `Recipe::ema` it sees the raw weights, and a write restarts that parameter's average.
  std::function<void(const EpochMetrics&)> on_epoch{};
  /// Treats the test set as a validation set: prints the task's scores at the end, and keeps the
  /// model of the best epoch in `best/`.
  bool keep_best = false;
  /// More lines for the introduction and the report.
  Facts facts{};
  /// What else the caller needs to set the run up again, such as its augmentation. The checkpoint
  /// keeps it for `read_saved_run`.
  Settings settings{};
};

struct FitResult {
  History history{};
  Path folder{};                           ///< where the run was saved, if it was
  bool finished = false;                   ///< false if it was stopped
  std::optional<Evaluation> test{};        ///< of the finished model, if there is a test set
  int best_epoch = 0;                      ///< with `keep_best`, the one in `best/`, from 1
  std::string graph_unsupported_reason{};  ///< why a GPU's step could not be recorded, if so
  bool stopped_early = false;              ///< it finished because its patience ran out
};

}  // namespace vit
