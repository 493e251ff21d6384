/// What a run says about itself at its start and in its report.
#pragma once

#include <cmath>

#include "vit/nn/lora.hpp"
#include "vit/train/fit.hpp"
#include "vit/train/task.hpp"

namespace vit::detail {

/// `test` may be null.
inline Facts run_facts(const Layer& model, const std::string& recipe, const Dataset& train,
                       const Dataset* test, const FitOptions& options, const Communicator& ranks) {
  const std::string size = with_commas(count_parameters(model.parameters()).total) + " parameters";
  const ImageModel* whole = model.as_image_model();
  const char* purpose = options.keep_best ? " for validation" : " for testing";
  Facts all{{"device", text(model.device().description(), ", ", model.precision(), ", ",
                            num_threads(), num_threads() == 1 ? " thread" : " threads",
                            ranks.size() > 1 ? text(" on each of ", ranks.size(), " ranks") : "")},
            {"model", whole != nullptr ? text(whole->config(), "; ", size) : size},
            {"recipe", recipe},
            {"data", with_commas(train.size()) + " for training" +
                         (test != nullptr ? ", " + with_commas(test->size()) + purpose : "")}};
  if (const std::optional<LoraOptions> lora = lora_options(model)) {
    const Index trainable = count_parameters(model.parameters()).trainable;
    all.emplace_back("LoRA", text(*lora, "; ", with_commas(trainable), " trainable parameters"));
  }
  if (whole != nullptr && whole->patch_dropout() > 0)
    all.emplace_back("patches", text(100 * whole->patch_dropout(), "% dropped in training"));
  all.insert(all.end(), options.facts.begin(), options.facts.end());
  return all;
}

inline std::string run_report(const Task& task, Report report) {
  for (EpochMetrics& epoch : report.history) {
    for (Metrics* metrics : {&epoch.train, &epoch.test})  // a chart takes finite values alone
      std::erase_if(*metrics, [](const auto& metric) { return !std::isfinite(metric.second); });
  }
  std::string title = "Training report";
  if (report.evaluation != nullptr) {
    const std::string scores = task.describe(*report.evaluation);
    title = (report.validating ? "Validation " : "Test ") +
            scores.substr(0, scores.find_first_of(",\n"));
  }
  return report_html(report, title, task.report(report));
}

}  // namespace vit::detail
