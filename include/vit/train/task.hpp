#pragma once

#include <exception>
#include <limits>
#include <string>
#include <vector>

#include "vit/core/format.hpp"
#include "vit/report/report.hpp"
#include "vit/train/evaluate.hpp"
#include "vit/train/recipe.hpp"

namespace vit {

/// What a task makes of some of a batch's outputs. The tensors are fp32, on any device.
struct TaskLoss {
  Tensor losses{};      ///< of any shape; their sum is these samples' share of the batch's loss
  Tensor grad{};        ///< of that sum, by the outputs
  Tensor statistics{};  ///< [K, ...]: row k is added to the total of the k-th of `statistics()`
};

/// What a model is trained for: the targets, the loss, the metrics and a part of the report.
/// To make one, override `name` and `loss`.
class Task {
 public:
  virtual ~Task() = default;

  /// With any settings that change the loss. It must be the same to resume a run.
  virtual std::string name() const = 0;

  /// `outputs` and `targets` are on the model's device, and may be a part of a batch: divide by
  /// `batch_size`, not by their own size. Many threads may call it at once.
  virtual TaskLoss loss(const Tensor& outputs, const Tensor& targets, Index batch_size) const = 0;

  /// The names of what `loss` counts for the metrics.
  virtual std::vector<std::string> statistics() const { return {}; }

  /// From the statistics' totals over so many samples. By default, the mean of each.
  virtual Metrics metrics(Metrics totals, Index samples) const {
    for (auto& [name, total] : totals) total /= static_cast<double>(samples);
    return totals;
  }

  /// The best epoch has the highest merit on the validation set, and among those the lowest loss.
  virtual double merit(const Metrics& /*validation*/) const { return 0; }

  /// HTML for the report. `html::escape` keeps text as text.
  virtual std::string report(const Report& /*report*/) const { return ""; }

  /// For the end of a run. Its first line, up to a comma, is the report's title.
  virtual std::string describe(const Evaluation& evaluation) const {
    return "loss " + decimals(evaluation.loss, 4) + listed(", ", evaluation.metrics) + '\n';
  }

  /// For an epoch's line, after its training loss.
  virtual std::string epoch_summary(const EpochMetrics& epoch, bool validating) const {
    if (!epoch.test_loss) return listed("  ", epoch.train);
    return text(listed("  ", epoch.train), validating ? "  val" : "  test", " loss ",
                decimals(*epoch.test_loss, 4), listed("  ", epoch.test));
  }

  /// Throws unless the model and the data suit this task. `what` names the data.
  VIT_API virtual void check(const Layer& model, const Dataset& data, const char* what) const;

  /// Before a run: takes the task's part of the recipe, and tells the model what its outputs mean.
  virtual void prepare(Layer& model, const Recipe& recipe, const Dataset& train) {
    require(recipe.label_smoothing == 0 && recipe.class_weights.empty() && !recipe.mix.active(),
            "Trainer: label_smoothing, class_weights and mix are for classification");
    ImageModel* whole = model.image_model();
    if (whole == nullptr) return;
    if (whole->problem_type() == ProblemType::single_label)
      whole->set_problem_type(ProblemType::regression);
    if (train.class_names().size() == whole->labels().size())
      whole->set_labels(train.class_names());
  }

  /// After a run, however it has ended: undoes what `prepare` did to the model for training alone.
  virtual void finish(Layer& /*model*/) {}

  /// During a run: calls `use` with the model as `finish` would leave it, to save it. The weights
  /// are then exactly as they were.
  virtual void as_finished(Layer& /*model*/, FunctionRef<void()> use) const { use(); }

  /// True if a GPU may record `loss` once and replay it: it uses only device ops, and whatever
  /// changes between updates is in device tensors.
  virtual bool replayable() const { return false; }

  /// On the host, before each update, with the samples of all ranks. False skips the update.
  virtual bool begin_update(const Dataset& /*data*/, std::span<const Index> /*samples*/) {
    return true;
  }

  /// After that, for a loss whose denominator depends on the augmented targets: `load_batch` reads
  /// the samples with this key. False skips the update.
  virtual bool weigh_targets(const Dataset& /*data*/, std::span<const Index> /*samples*/,
                             RandomKey /*augmentation*/) {
    return true;
  }

  /// If the recipe mixes: each sample with the one before it.
  virtual Batch mix(const Batch& batch, RandomKey /*key*/) const { return batch; }

  /// By default, `loss` and `metrics` over all the data.
  VIT_API virtual Evaluation evaluate(const Layer& model, const Dataset& data,
                                      const EvaluationOptions& options) const;

  /// `metrics` of totals that are in the order of `statistics()`. Any that is not finite is NaN.
  Metrics metrics_of(std::span<const double> totals, Index samples) const {
    Metrics named;
    for (const std::string& statistic : statistics())
      named.emplace(statistic, totals[named.size()]);
    named = metrics(std::move(named), samples);
    for (auto& [name, value] : named) {
      if (!std::isfinite(value)) value = std::numeric_limits<double>::quiet_NaN();
    }
    return named;
  }

 private:
  static std::string listed(const char* separator, const Metrics& metrics) {
    std::string all;
    for (const auto& [name, value] : metrics)
      all += text(separator, printable(name), ' ', decimals(value, 4));
    return all;
  }
};

/// Calls a task's `prepare`, and at the end of the scope its `finish`.
class PreparedTask {
 public:
  PreparedTask(Task& task, Layer& model, const Recipe& recipe, const Dataset& train)
      : task_(task), model_(model) {
    task.prepare(model, recipe, train);
  }
  PreparedTask(const PreparedTask&) = delete;
  PreparedTask& operator=(const PreparedTask&) = delete;

  ~PreparedTask() noexcept(false) {
    try {
      task_.finish(model_);
    } catch (...) {
      if (std::uncaught_exceptions() == exceptions_) throw;  // else the first error is the cause
    }
  }

 private:
  Task& task_;
  Layer& model_;
  int exceptions_ = std::uncaught_exceptions();
};

/// Scores a model on every sample, with no dropout. Ranks share out the samples, and all get the
/// whole result; `expect_agreement` checks that they have the same model and data.
inline Evaluation evaluate(const Layer& model, const Task& task, const Dataset& data,
                           Index batch_size = 64, Communicator& ranks = Communicator::alone()) {
  expect_positive("evaluate", "batch_size", batch_size);
  task.check(model, data, "the test set");
  const Index first = 0;
  const std::vector<std::string> sizes = ranks.gather(text(
      data.size(), " samples with outputs ",
      ranks.size() > 1 ? model.forward(load_batch(data, {&first, 1}).images).shape() : Shape{}));
  for (const std::string& other : sizes)
    require(other == sizes[0], "evaluate: rank 0 has ", sizes[0], ", and another has ", other);
  return task.evaluate(model, data, {batch_size, &ranks});
}

#ifdef VIT_DEFINE_TRAIN

namespace detail {

inline double sum_of(const Tensor& x) {
  const std::vector<float> values = x.to_vector();
  return std::accumulate(values.begin(), values.end(), 0.0);
}

}  // namespace detail

VIT_API void Task::check(const Layer& model, const Dataset& data, const char* what) const {
  require(data.size() > 0, what, " is empty");
  const std::vector<std::string> names = statistics();
  std::set<std::string> taken{"loss", "updates", "seconds"};  // by the checkpoint
  for (const std::string& statistic : names)
    require(taken.insert(statistic).second, "Task: the statistic's name ", statistic, " is taken");

  const Index first = 0;
  const auto [images, targets] = load_batch(data, {&first, 1});
  const Tensor outputs = model.forward(images);
  const TaskLoss whole = loss(outputs, targets.to(outputs.device()), 1);
  const TaskLoss half = loss(outputs, targets.to(outputs.device()), 2);
  require(whole.losses.defined() && whole.grad.defined() && whole.grad.shape() == outputs.shape(),
          "Task: its loss must give losses, and a gradient of the outputs' shape ",
          outputs.shape());
  require(names.empty() ||
              (whole.statistics.rank() > 0 && whole.statistics.dim(0) == std::ssize(names)),
          "Task: its loss must give a row for each of its ", names.size(), " statistics, not ",
          whole.statistics.shape());
  for (const Tensor TaskLoss::*part : {&TaskLoss::losses, &TaskLoss::grad}) {
    const auto norm = [&](const TaskLoss& of) {
      return (of.*part).backend().norm({&(of.*part), 1}).item();
    };
    require(!(std::abs(norm(whole) - 2 * norm(half)) > 1e-3 * norm(whole)),
            "Task: its losses and their gradient must be divided by batch_size");
  }
}

VIT_API Evaluation Task::evaluate(const Layer& model, const Dataset& data,
                                  const EvaluationOptions& options) const {
  const Index width = 1 + std::ssize(statistics());
  const std::vector<double> by_batch = score_batches<double>(
      model, data, options, [&](const Tensor& outputs, const Tensor& targets) {
        const TaskLoss result = loss(outputs, targets.to(outputs.device()), 1);
        std::vector<double> sums{detail::sum_of(result.losses)};
        for (Index k = 1; k < width; ++k)
          sums.push_back(detail::sum_of(result.statistics.slice(k - 1, k)));
        return sums;
      });
  std::vector<double> totals(width);
  for (std::size_t i = 0; i < by_batch.size(); ++i) totals[i % width] += by_batch[i];
  return {.loss = totals[0] / static_cast<double>(data.size()),
          .metrics = metrics_of(std::span(totals).subspan(1), data.size())};
}

#endif

}  // namespace vit
