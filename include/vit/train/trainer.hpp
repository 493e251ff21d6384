#pragma once

#include "vit/core/api.hpp"
#include "vit/train/fit.hpp"
#include "vit/train/recipe.hpp"

namespace vit {

/// Throws on every rank, saying what differs, unless all have the same model and data. The
/// `Trainer` checks that itself.
VIT_API void expect_agreement(Layer& model, const Dataset& data, Communicator& ranks);

/// Trains any layer that gives logits, on its device, with cross-entropy.
class Trainer {
 public:
  /// With `ranks`, each of them makes the same calls, on the whole data. They start from rank 0's
  /// weights, share out each batch, and end with the same model. Rank 0 alone prints and saves.
  Trainer(Layer& model, const Recipe& recipe, Communicator& ranks = Communicator::alone())
      : model_(model), recipe_(recipe.checked()), ranks_(ranks) {}

  /// Scores the model on `test` after each epoch. A loss that is not finite throws an `Error`,
  /// and leaves the last checkpoint as it was.
  FitResult fit(const Dataset& train, const Dataset& test, const FitOptions& options = {}) {
    return run(train, &test, options);
  }

  FitResult fit(const Dataset& train, const FitOptions& options = {}) {
    return run(train, nullptr, options);
  }

 private:
  VIT_API FitResult run(const Dataset& train, const Dataset* test, const FitOptions& options);

  Layer& model_;
  Recipe recipe_;
  Communicator& ranks_;
};

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/train/trainer.impl.hpp"
#endif
