/// Linear probing: the best linear head on a backbone that stays as it is.
#pragma once

#include "vit/models/vision_transformer.hpp"
#include "vit/train/head/options.hpp"
#include "vit/train/trainer.hpp"

#ifdef VIT_DEFINE_TRAIN
#include "vit/train/head/head_run.hpp"
#endif

namespace vit {

/// Embeds each sample once, on the model's device and in its precision, and replaces the head's
/// weights by those that minimise the task's loss with an L2 penalty. What is frozen does not
/// matter and does not change. Give it data with no augmentation.
VIT_API HeadFit fit_head(VisionTransformer& model, Task& task, const Dataset& train,
                         const HeadOptions& options = {});

/// The same for any linear layer, on samples that are its inputs.
VIT_API HeadFit fit_head(Linear& head, Task& task, const Dataset& embeddings,
                         const HeadOptions& options = {});

/// For classification.
template <class Model>
HeadFit fit_head(Model& model, const Dataset& train, const HeadOptions& options = {}) {
  Classification task;
  return fit_head(model, task, train, options);
}

/// `fit_head` as a run of one epoch, with the `Trainer`'s output, files, stopping and resuming.
class HeadTrainer {
 public:
  HeadTrainer(VisionTransformer& model, Task& task, HeadOptions options = {})
      : model_(model), task_(&task), head_(std::move(options)) {}

  /// For classification.
  explicit HeadTrainer(VisionTransformer& model, HeadOptions options = {})
      : model_(model), head_(std::move(options)) {}

  FitResult fit(const Dataset& train, const Dataset& test, const FitOptions& options = {}) {
    return run(train, &test, options);
  }

  FitResult fit(const Dataset& train, const FitOptions& options = {}) {
    return run(train, nullptr, options);
  }

 private:
  VIT_API FitResult run(const Dataset& train, const Dataset* test, const FitOptions& options);

  VisionTransformer& model_;
  Task* task_ = nullptr;
  HeadOptions head_;
};

#ifdef VIT_DEFINE_TRAIN

namespace detail {

/// Checks the arguments, and gives every rank the weights of rank 0. Returns the part of a recipe
/// that the options stand for.
inline Recipe prepare_head_fit(Layer& model, const Linear& head, Task& task, const Dataset& train,
                               const Dataset* test, const HeadOptions& options) {
  require(!options.l2 || (*options.l2 > 0 && std::isfinite(*options.l2)),
          "fit_head: l2 must be positive and finite, not ", options.l2.value_or(0));
  require(!head.is_wrapped() && !head.lora(),
          "fit_head: the head must be a plain Linear, not a wrapped or adapted one");
  Recipe recipe{.class_weights = options.class_weights, .seed = options.seed};
  Communicator& ranks = *options.ranks;
  if (ranks.size() > 1) {
    Agreement agreement(ranks);
    agreement.on_model(model);
    agreement.on_recipe(task, recipe);
    agreement.on("the head's options", {{"l2", options.l2.value_or(0)}});
    agreement.on_data("the training set", &train, identity::contents(train));
    agreement.on_data("the test set", test,
                      test != nullptr ? std::optional(identity::contents(*test)) : std::nullopt);
    broadcast(named_weights(model), ranks);
  }
  task.check(model, train, "the training set");
  if (test != nullptr) task.check(model, *test, "the test set");
  if (test != nullptr) expect_same_classes(*test, train.class_names(), "the training set");
  return recipe;
}

inline Linear& head_to_fit(VisionTransformer& model) {
  require(model.has_head(), "fit_head: the model has no head; give it one with reset_head");
  require(!model.whole_head().second_classifier,
          "fit_head: a distilled model has two heads; give it one with reset_head");
  return model.head();
}

/// Tells the communicator whether this rank has left the common order of calls.
template <class Work>
auto noting_failure(Communicator& ranks, const Work& work) {
  ranks.set_failed(true);
  auto result = work();
  ranks.set_failed(false);
  return result;
}

}  // namespace detail

VIT_API HeadFit fit_head(Linear& head, Task& task, const Dataset& embeddings,
                         const HeadOptions& options) {
  require(embeddings.sample_shape() == Shape{head.in_features()}, "fit_head: the head takes ",
          head.in_features(), " inputs, not samples of the shape ", embeddings.sample_shape());
  return detail::noting_failure(*options.ranks, [&] {
    const Recipe recipe = detail::prepare_head_fit(head, head, task, embeddings, nullptr, options);
    const PreparedTask prepared(task, head, recipe, embeddings);
    return detail::HeadSolver(head, task, embeddings, options).solve();
  });
}

VIT_API HeadFit fit_head(VisionTransformer& model, Task& task, const Dataset& train,
                         const HeadOptions& options) {
  Linear& head = detail::head_to_fit(model);
  return detail::noting_failure(*options.ranks, [&] {
    const Recipe recipe = detail::prepare_head_fit(model, head, task, train, nullptr, options);
    const PreparedTask prepared(task, model, recipe, train);
    detail::adopt_preprocessing(model, train, nullptr);
    detail::EmbeddingStore store(head.in_features(), train.size(), options);
    detail::Embeddings embeddings(model, train, 0, options);
    embeddings.fill(store);
    return detail::solve_head(head, task, embeddings, store, options);
  });
}

VIT_API FitResult HeadTrainer::run(const Dataset& train, const Dataset* test,
                                   const FitOptions& options) {
  Classification classification;
  Task& task = task_ != nullptr ? *task_ : classification;
  require(!options.resume || (!options.out.empty() && !options.numbered),
          "HeadTrainer: resume needs the folder `out`, not a new numbered one");
  require(!options.keep_best || test != nullptr,
          "HeadTrainer: keep_best needs a set to validate on");
  require(!options.on_epoch, "HeadTrainer: there are no epochs for on_epoch to come between");
  const Linear& head = detail::head_to_fit(model_);
  if (!options.out.empty()) model_.expect_savable();
  HeadOptions head_options = head_;
  if (options.stop != nullptr) head_options.stop = options.stop;
  return detail::noting_failure(*head_.ranks, [&] {
    const Recipe recipe = detail::prepare_head_fit(model_, head, task, train, test, head_options);
    const PreparedTask prepared(task, model_, recipe, train);
    detail::adopt_preprocessing(model_, train, test);
    return detail::HeadRun(model_, task, recipe, head_options, train, test, options).run();
  });
}

#endif

}  // namespace vit
