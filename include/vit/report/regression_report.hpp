/// The table and the report's sections of `Regression`.
#pragma once

#include "vit/report/output_scores.hpp"
#include "vit/report/report.hpp"
#include "vit/report/score_rows.hpp"
#include "vit/report/square_chart.hpp"

namespace vit::detail {

/// Four significant digits, or the whole number if that has more.
inline std::string amount(double value) {
  const bool is_long = std::abs(value) >= 1e3 && std::abs(value) < 1e12;
  return is_long ? decimals(value, 0) : text(std::setprecision(4), value);
}

/// `means` are the guesses to compare with.
inline ScoreRows value_rows(const Evaluation& evaluation, const std::vector<double>& means) {
  ScoreRows table{{{"target", {"MAE", "R2", "mean", "its MAE", "its R2"}}}};
  for (std::size_t k = 0; k < means.size(); ++k) {
    const OutputValues& values = evaluation.outputs[k];
    const ValueScore score(values);
    const ValueScore guess(values.actual, means[k]);
    table.rows.push_back({values.name,
                          {amount(score.mae), decimals(score.r2, 3), amount(means[k]),
                           amount(guess.mae), decimals(guess.r2, 3)}});
  }
  return table;
}

inline std::string predicted_against_true(const OutputValues& values, const Dataset& data) {
  constexpr Index kMostDots = 1000;
  const auto [least_actual, most_actual] = std::ranges::minmax(values.actual);
  const auto [least_predicted, most_predicted] = std::ranges::minmax(values.predicted);
  const double least = std::min(least_actual, least_predicted);
  const double most = std::max(most_actual, most_predicted);
  html::SquareChart chart(least, most);
  chart.add_guide({least, least}, {most, most});
  for (Index i = 0; i < data.size(); i += ceil_div(data.size(), kMostDots))
    chart.add_dot({values.actual[i], values.predicted[i]}, "s0 dot", data.name(i));
  return chart.svg(values.name, "true", "predicted");
}

inline std::string value_sections(const Report& report, const std::vector<double>& means) {
  const std::vector<OutputValues>& outputs = report.evaluation->outputs;
  std::string out =
      "<h2>Targets</h2><p>The mean absolute error in the data's units, and R², beside those of "
      "always guessing the training mean.</p>" +
      value_rows(*report.evaluation, means).as_html() +
      "<h2>Predicted against true</h2><p>A right answer is on the dashed line. Point at a dot for "
      "its file.</p>";
  for (std::size_t k = 0; k < std::min(outputs.size(), kMostCharts); ++k)
    out += predicted_against_true(outputs[k], *report.test);
  return out;
}

/// Each image is judged by its largest error, in standard deviations of that target.
inline std::string worst_value_mistakes(const Report& report,
                                        const std::vector<double>& deviations) {
  const std::vector<OutputValues>& outputs = report.evaluation->outputs;
  std::vector<double> errors(report.test->size());
  std::vector<const OutputValues*> worst(errors.size());
  for (std::size_t k = 0; k < outputs.size(); ++k) {
    for (std::size_t i = 0; i < errors.size(); ++i) {
      const double error = std::abs(outputs[k].predicted[i] - outputs[k].actual[i]) / deviations[k];
      if (error > errors[i]) std::tie(errors[i], worst[i]) = std::pair(error, &outputs[k]);
    }
  }
  std::vector<Index> order = descending_order(errors);
  order.resize(std::min(order.size(), kMistakesShown));
  std::string figures;
  for (const Index i : order) {
    if (worst[i] == nullptr) break;
    figures +=
        report.mistake(i, text(html::escape(worst[i]->name), " <b>", amount(worst[i]->actual[i]),
                               "</b>, taken for ", amount(worst[i]->predicted[i])));
  }
  return mistakes_section("The largest errors, relative to each target's spread.", figures);
}

}  // namespace vit::detail
