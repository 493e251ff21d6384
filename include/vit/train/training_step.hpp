#pragma once

#include <memory>
#include <vector>

#include "vit/train/graph_executor.hpp"

namespace vit {

/// One update of a model. The task must have been prepared, and the data checked.
class TrainingStep {
 public:
  TrainingStep(Layer& model, Task& task, Optimizer& optimizer, const Recipe& recipe,
               const Dataset& data, Communicator& ranks = Communicator::alone())
      : model_(model), task_(task), optimizer_(optimizer), recipe_(recipe), data_(data) {
    const Index batch_size = ceil_div(recipe.batch_size, ranks.size());
    const Index totals = 1 + std::ssize(task.statistics());
    const Index full_update = recipe.samples_an_update();
    FlatParameters& flat = optimizer.flat();
    if (!model.device().is_host() && model.keeps_samples_apart() && task.replayable() &&
        full_update >= ranks.size()) {
      executor_ = std::make_unique<GraphExecutor>(model, flat, data, batch_size, totals, ranks,
                                                  full_update);
    } else {
      executor_ = std::make_unique<Executor>(model, flat, data, batch_size, totals, ranks);
    }
  }

  /// `number` counts the updates before this one, and decides the dropout masks.
  void run(const UpdateSamples& samples, Index number) {
    if (!task_.begin_update(data_, samples.indices())) return;
    if (!task_.weigh_targets(data_, samples.indices(), samples.augmentation())) return;
    const auto learn = [&](const Batch& batch, Tape& tape) {
      const Tensor outputs = model_.forward(batch.images, tape);
      TaskLoss loss =
          task_.loss(outputs, batch.labels.to(outputs.device()), std::ssize(samples.indices()));
      model_.backward(loss.grad, tape);
      return loss;
    };
    // A loss that is not finite stays in the epoch's total, and so blocks every later update too.
    const auto update = [&](const Tensor& total_loss) {
      optimizer_.apply_step({.clip_norm = recipe_.clip_norm, .guard = total_loss});
    };
    optimizer_.prepare_step();
    executor_->run(samples, key_for(RandomUse::dropout, recipe_.seed)[number], {learn, update});
  }

  Executor& executor() { return *executor_; }

  /// The sums of the loss and of each statistic since the last reset. It waits for the device.
  std::vector<double> totals() const {
    const std::vector<float> sums = executor_->totals().to_vector();
    return {sums.begin(), sums.end()};
  }

  /// To zeros, or to where a run had got.
  void reset_totals(const std::vector<double>& to) {
    std::vector<float> sums(to.begin(), to.end());
    sums.resize(executor_->totals().size());
    executor_->totals().copy_from(Tensor::from(sums));
  }

 private:
  Layer& model_;
  Task& task_;
  Optimizer& optimizer_;
  const Recipe& recipe_;
  const Dataset& data_;
  std::unique_ptr<Executor> executor_;
};

}  // namespace vit
