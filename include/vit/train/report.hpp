#pragma once

#include <string>
#include <utility>
#include <vector>

#include "vit/core/api.hpp"
#include "vit/models/vision_transformer.hpp"
#include "vit/train/evaluate.hpp"
#include "vit/train/metrics.hpp"

namespace vit {

/// Names and values that describe a run.
using Facts = std::vector<std::pair<std::string, std::string>>;

/// What a report shows. A section whose inputs are missing is left out.
struct Report {
  Facts facts{};
  History history{};
  std::vector<std::string> class_names{};
  const Dataset* test = nullptr;
  const Evaluation* evaluation = nullptr;  ///< on `test`
  const VisionTransformer* model = nullptr;
  const Dataset* train = nullptr;
  bool validating = false;  ///< whether `test` is a validation set
};

/// One HTML page with no scripts and no links: curves, confusion matrix, inputs, worst mistakes,
/// attention.
VIT_API std::string report_html(const Report& report);

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/train/report.impl.hpp"
#endif
