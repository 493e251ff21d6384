#pragma once

#include "vit/core/api.hpp"
#include "vit/train/classification.hpp"
#include "vit/train/fit.hpp"

#ifdef VIT_DEFINE_TRAIN
#include "vit/models/encoder.hpp"
#include "vit/train/run.hpp"
#endif

namespace vit {

/// Throws on every rank, saying what differs, unless all have the same model and data. The
/// `Trainer` checks that itself.
VIT_API void expect_agreement(Layer& model, const Dataset& data, Communicator& ranks);

/// Trains any layer, on its device, for a task.
class Trainer {
 public:
  /// With `ranks`, each of them makes the same calls, on the whole data. They start from rank 0's
  /// weights, share out each batch, and end with the same model. Rank 0 alone prints and saves.
  Trainer(Layer& model, Task& task, const Recipe& recipe,
          Communicator& ranks = Communicator::alone())
      : model_(model), task_(&task), recipe_(recipe.checked()), ranks_(ranks) {}

  /// For classification.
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
  Task* task_ = nullptr;
  Recipe recipe_;
  Communicator& ranks_;
};

#ifdef VIT_DEFINE_TRAIN

namespace detail {

/// The model is saved with the normalisation that it is trained on, and the resizing that it is
/// scored with.
inline void adopt_preprocessing(ImageModel& model, const Dataset& train, const Dataset* test) {
  const std::optional<Preprocessing> own = model.info().preprocessing;
  const std::optional<Preprocessing> trained = train.preprocessing(own);
  std::optional<Preprocessing> found =
      trained && test != nullptr ? test->preprocessing(trained) : std::nullopt;
  if (found && trained && (trained != own || train.preprocessing(std::nullopt))) {
    found->mean = trained->mean;  // the training set has said, and not just left it to the model
    found->deviation = trained->deviation;
  }
  if (!found) found = trained;
  if (found != own) model.set_preprocessing(found);
  // On the same samples in every run, so that a resumed one saves the same.
  if (model.assumes_plain_pixels()) model.check_training_images(identity::probe(train, true), true);
}

}  // namespace detail

VIT_API void expect_agreement(Layer& model, const Dataset& data, Communicator& ranks) {
  if (ranks.size() == 1) return;
  detail::Agreement agreement(ranks);
  agreement.on_model(model);
  agreement.on_data("the data", &data, detail::identity::contents(data));
  agreement.on_outputs(model, data);
}

VIT_API FitResult Trainer::run(const Dataset& train, const Dataset* test,
                               const FitOptions& options) try {
  Classification classification;
  Task& task = task_ != nullptr ? *task_ : classification;

  // A checkpoint, and other ranks, are compared with every sample. A stop does not wait for that.
  detail::KnownData known_train{&train};
  detail::KnownData known_test{test};
  if (ranks_.size() > 1 || !options.out.empty())
    known_train.contents = detail::identity::contents(train, options.stop);
  const bool validates = options.keep_best || recipe_.patience > 0;
  if (test != nullptr && (ranks_.size() > 1 || (validates && !options.out.empty())))
    known_test.contents = detail::identity::contents(*test, options.stop);
  if (ranks_.any(options.stop != nullptr && *options.stop ? 1 : 0) != 0)
    known_train.contents = known_test.contents = std::nullopt;

  detail::Agreement agreement(ranks_);
  agreement.on_model(model_);
  agreement.on_recipe(task, recipe_);
  agreement.on_data("the training set", &train, known_train.contents);
  agreement.on_data("the test set", test, known_test.contents);

  require(!options.resume || (!options.out.empty() && !options.numbered),
          "Trainer: resume needs the folder `out`, not a new numbered one");
  require(!model_.is_frozen(), "Trainer: the model has no trainable parameter");
  require(model_.precision() != DType::i8, "Trainer: int8 is for inference; train in fp32 or bf16");
  require(!merges_tokens(model_),
          "Trainer: token merging is for inference; call set_token_merging(0) to train");
  require(!options.keep_best || test != nullptr, "Trainer: keep_best needs a set to validate on");
  require(recipe_.patience == 0 || test != nullptr, "Trainer: patience needs a set to validate on");
  task.check(model_, train, "the training set");
  if (test != nullptr) task.check(model_, *test, "the test set");
  if (test != nullptr) detail::expect_same_classes(*test, train.class_names(), "the training set");
  ImageModel* whole = model_.image_model();
  if (whole != nullptr && !options.out.empty()) whole->expect_savable();  // now, not hours later

  const PreparedTask prepared(task, model_, recipe_, train);
  if (whole != nullptr) detail::adopt_preprocessing(*whole, train, test);
  FitResult result =
      detail::Run(model_, task, recipe_, known_train, known_test, options, ranks_).run();
  ranks_.wait_for_all();  // so that every rank can open what rank 0 has saved
  ranks_.set_failed(false);
  return result;
} catch (...) {
  ranks_.set_failed(true);
  throw;
}

#endif

}  // namespace vit
