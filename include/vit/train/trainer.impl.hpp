#pragma once

#include "vit/train/evaluate.impl.hpp"
#include "vit/train/run.hpp"
#include "vit/train/trainer.hpp"

namespace vit {

VIT_API void expect_agreement(Layer& model, const Dataset& data, Communicator& ranks) {
  detail::Agreement agreement(ranks);
  agreement.on_model(model);
  agreement.on_data("the data", &data);
  agreement.on_outputs(model, data);
}

VIT_API FitResult Trainer::run(const Dataset& train, const Dataset* test,
                               const FitOptions& options) try {
  detail::Agreement agreement(ranks_);
  agreement.on_model(model_);
  agreement.on_recipe(recipe_);
  agreement.on_data("the training set", &train);
  agreement.on_data("the test set", test);
  require(!options.resume || (!options.out.empty() && !options.numbered),
          "Trainer: resume needs the folder `out`, not a new numbered one");
  require(count_parameters(model_.parameters()).trainable > 0,
          "Trainer: the model has no trainable parameter");
  require(model_.precision() != DType::i8, "Trainer: int8 is for inference; train in fp32 or bf16");
  require(!options.keep_best || test != nullptr, "Trainer: keep_best needs a set to validate on");
  const Index classes = check_data(model_, train, "the training set");
  expect_class_weights("Trainer", recipe_.class_weights, classes);
  if (test != nullptr) {
    check_data(model_, *test, "the test set");
    detail::expect_same_classes(*test, train.class_names(), "the training set");
  }
  FitResult result = detail::Run(model_, recipe_, train, test, options, classes, ranks_).run();
  ranks_.wait_for_all();  // so that every rank can open what rank 0 has saved
  ranks_.set_failed(false);
  return result;
} catch (...) {
  ranks_.set_failed(true);
  throw;
}

}  // namespace vit
