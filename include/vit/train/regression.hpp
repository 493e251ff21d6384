#pragma once

#include "vit/train/per_output_task.hpp"

#ifdef VIT_DEFINE_TRAIN
#include "vit/report/regression_report.hpp"
#include "vit/train/output_layer.hpp"
#endif

namespace vit {

/// Numbers for each sample: outputs [B, targets], and the squared error in standard deviations of
/// the training targets. Its metrics are "mae" and "r2", each the mean over the targets.
///
/// From `prepare` to `finish` the model gives standard scores, so that one learning rate suits any
/// units. Whenever it is saved, and after the run, its last layer gives the data's own units.
class Regression final : public PerOutputTask {
 public:
  /// A run finds the means and deviations in its training set.
  Regression() = default;
  /// To evaluate a model beside always guessing this set's means.
  explicit Regression(const Dataset& train) { measure(train); }

  std::string name() const override { return "regression on standard scores"; }

  double merit(const Metrics& validation) const override {
    return EpochMetrics::find(validation, "r2").value_or(0);
  }

  VIT_API void check(const Layer& model, const Dataset& data, const char* what) const override;
  VIT_API void prepare(Layer& model, const Recipe& recipe, const Dataset& train) override;
  VIT_API void finish(Layer& model) override;
  VIT_API void as_finished(Layer& model, FunctionRef<void()> use) const override;
  VIT_API Evaluation evaluate(const Layer& model, const Dataset& data,
                              const EvaluationOptions& options) const override;
  VIT_API std::string describe(const Evaluation& evaluation) const override;
  VIT_API std::string report(const Report& report) const override;
  VIT_API std::string epoch_summary(const EpochMetrics& epoch, bool validating) const override;

 private:
  VIT_API void measure(const Dataset& train);

  Term term(Index column, double output, double target) const override {
    const double mean = means_.empty() ? 0 : means_.at(column);
    const double deviation = means_.empty() ? 1 : deviations_[column];
    const double per_output = gives_standard_scores_ ? 1 : 1 / deviation;
    const double error = gives_standard_scores_ ? output - (target - mean) / deviation
                                                : (output - target) / deviation;
    return {error * error, 2 * error * per_output};
  }

  std::vector<double> means_;
  std::vector<double> deviations_;
  bool gives_standard_scores_ = false;
  std::optional<Parameter> finished_bias_;  // of the last model that it has trained
};

#ifdef VIT_DEFINE_TRAIN

VIT_API void Regression::measure(const Dataset& train) {
  const Tensor targets = all_targets(train);
  require(targets.rank() == 2 && train.size() > 0,
          "Regression: the training set must have a row of targets for each sample");
  const std::span<float> values = targets.values();
  const Index width = targets.dim(1);
  const auto count = static_cast<double>(train.size());
  means_.assign(width, 0);
  deviations_.assign(width, 0);
  for (Index i = 0; i < targets.size(); ++i) means_[i % width] += values[i];
  for (double& mean : means_) mean /= count;
  for (Index i = 0; i < targets.size(); ++i)
    deviations_[i % width] += std::pow(values[i] - means_[i % width], 2) / count;
  for (double& deviation : deviations_) deviation = deviation > 0 ? std::sqrt(deviation) : 1;
}

VIT_API void Regression::check(const Layer& model, const Dataset& data, const char* what) const {
  PerOutputTask::check(model, data, what);
  expect_targets(
      data, what, [](float y) { return std::isfinite(y); }, "finite");
}

VIT_API void Regression::prepare(Layer& model, const Recipe& recipe, const Dataset& train) {
  measure(train);
  const detail::OutputLayer last(model, std::ssize(means_));
  // A new head starts near 0, which is the mean. A trained one keeps its answers.
  ImageModel* whole = model.image_model();
  const bool is_trained =
      whole != nullptr
          ? whole->problem_type() == ProblemType::regression
          : last.bias().is_as_loaded() ||
                (finished_bias_ && finished_bias_->identity() == last.bias().identity());
  const Index first = 0;
  last.expect_last(model, load_batch(train, {&first, 1}).images);
  Task::prepare(model, recipe, train);
  if (whole != nullptr) whole->set_problem_type(ProblemType::regression);
  gives_standard_scores_ = true;
  if (!is_trained || last.is_zero()) return;

  std::vector<double> scale;
  std::vector<double> shift;
  for (std::size_t k = 0; k < means_.size(); ++k) {
    scale.push_back(1 / deviations_[k]);
    shift.push_back(-means_[k] / deviations_[k]);
  }
  last.transform(scale, shift);
}

VIT_API void Regression::finish(Layer& model) {
  if (!std::exchange(gives_standard_scores_, false)) return;
  const detail::OutputLayer last(model, std::ssize(means_));
  last.transform(deviations_, means_);
  finished_bias_ = last.bias();
}

VIT_API void Regression::as_finished(Layer& model, FunctionRef<void()> use) const {
  if (!gives_standard_scores_) return use();
  detail::OutputLayer(model, std::ssize(means_)).while_transformed(deviations_, means_, use);
}

VIT_API Evaluation Regression::evaluate(const Layer& model, const Dataset& data,
                                        const EvaluationOptions& options) const {
  const Index width = data.target_shape().value_or(Shape{}).elements();
  require(means_.empty() || std::ssize(means_) == width, "Regression: the training set has ",
          means_.size(), " targets, and this one ", width);
  Evaluation result = collect(model, data, options);
  for (Index k = 0; k < width; ++k) {
    if (gives_standard_scores_) {
      for (float& value : result.outputs[k].predicted)
        value = static_cast<float>(value * deviations_[k] + means_[k]);
    }
    const ValueScore score(result.outputs[k]);
    result.metrics["mae"] += score.mae / static_cast<double>(width);
    result.metrics["r2"] += score.r2 / static_cast<double>(width);
  }
  return result;
}

VIT_API std::string Regression::describe(const Evaluation& evaluation) const {
  std::vector<double> means = means_;
  for (std::size_t k = means.size(); k < evaluation.outputs.size(); ++k)
    means.push_back(mean_of(evaluation.outputs[k].actual));
  return text("R2 ", decimals(merit(evaluation.metrics), 4),
              means.size() == 1 ? " and MAE " + detail::amount(evaluation.metrics.at("mae"))
                                : " on average",
              ", beside always guessing ", means_.empty() ? "this set's" : "the training",
              " mean\n", detail::value_rows(evaluation, means).as_text());
}

VIT_API std::string Regression::report(const Report& report) const {
  if (report.evaluation == nullptr || means_.empty()) return "";
  const bool has_images = detail::is_image(report.test->sample_shape());
  return detail::value_sections(report, means_) +
         (has_images ? detail::worst_value_mistakes(report, deviations_) : "");
}

/// The errors of several targets are in different units, so their mean is left out.
VIT_API std::string Regression::epoch_summary(const EpochMetrics& epoch, bool validating) const {
  if (!epoch.test_loss) return "";
  const std::optional<double> mae = EpochMetrics::find(epoch.test, "mae");
  return text(validating ? "  val" : "  test", " loss ", decimals(*epoch.test_loss, 4), "  R2 ",
              decimals(merit(epoch.test), 4),
              mae && means_.size() == 1 ? "  MAE " + detail::amount(*mae) : "");
}

#endif

}  // namespace vit
