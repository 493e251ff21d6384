#pragma once

#include "vit/train/per_output_task.hpp"

#ifdef VIT_DEFINE_TRAIN
#include "vit/report/multi_label_report.hpp"
#endif

namespace vit {

/// Any number of tags for each sample: logits [B, tags], targets from 0 to 1, and binary
/// cross-entropy. Its metric is "map", the mean over the tags of their average precision.
class MultiLabel final : public PerOutputTask {
 public:
  std::string name() const override { return "multi-label binary cross-entropy"; }

  double merit(const Metrics& validation) const override {
    return EpochMetrics::find(validation, "map").value_or(0);
  }

  void check(const Layer& model, const Dataset& data, const char* what) const override {
    PerOutputTask::check(model, data, what);
    expect_targets(
        data, what, [](float y) { return y >= 0 && y <= 1; }, "from 0 to 1");
  }

  void prepare(Layer& model, const Recipe& recipe, const Dataset& train) override {
    Task::prepare(model, recipe, train);
    if (ImageModel* whole = model.image_model()) whole->set_problem_type(ProblemType::multi_label);
  }

  VIT_API Evaluation evaluate(const Layer& model, const Dataset& data,
                              const EvaluationOptions& options) const override;
  VIT_API std::string describe(const Evaluation& evaluation) const override;
  VIT_API std::string report(const Report& report) const override;

  std::string epoch_summary(const EpochMetrics& epoch, bool validating) const override {
    if (!epoch.test_loss) return "";
    return text(validating ? "  val" : "  test", " loss ", decimals(*epoch.test_loss, 4), "  mAP ",
                percent(merit(epoch.test)));
  }

 private:
  Term term(Index /*column*/, double logit, double target) const override {
    const double small_side = std::exp(-std::abs(logit));  // which cannot overflow
    return {std::max(logit, 0.0) - logit * target + std::log1p(small_side),
            (logit > 0 ? 1 : small_side) / (1 + small_side) - target};
  }
};

#ifdef VIT_DEFINE_TRAIN

VIT_API Evaluation MultiLabel::evaluate(const Layer& model, const Dataset& data,
                                        const EvaluationOptions& options) const {
  Evaluation result = collect(model, data, options);
  double total = 0;
  for (const OutputValues& tag : result.outputs) total += TagScore(tag).average_precision;
  result.metrics = {{"map", total / static_cast<double>(result.outputs.size())}};
  return result;
}

VIT_API std::string MultiLabel::describe(const Evaluation& evaluation) const {
  return detail::map_beside_guessing(evaluation) + '\n' + detail::tag_rows(evaluation).as_text();
}

VIT_API std::string MultiLabel::report(const Report& report) const {
  if (report.evaluation == nullptr) return "";
  const bool has_images = detail::is_image(report.test->sample_shape());
  return detail::tag_sections(*report.evaluation) +
         (has_images ? detail::worst_tag_mistakes(report, *report.evaluation) : "");
}

#endif

}  // namespace vit
