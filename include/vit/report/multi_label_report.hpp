/// The table and the report's sections of `MultiLabel`.
#pragma once

#include "vit/report/output_scores.hpp"
#include "vit/report/report.hpp"
#include "vit/report/score_rows.hpp"
#include "vit/report/square_chart.hpp"

namespace vit::detail {

inline ScoreRows tag_rows(const Evaluation& evaluation) {
  ScoreRows table{{{"tag", {"AP", "precision", "recall", "images"}}}};
  for (const OutputValues& tag : evaluation.outputs) {
    const TagScore score(tag);
    const ClassScore& half = score.at_half;
    const auto share = [](double value, Index of) { return of == 0 ? "-" : percent(value, 1); };
    table.rows.push_back(
        {tag.name,
         {share(score.average_precision, half.samples), share(half.precision(), half.predictions),
          share(half.recall(), half.samples), text(half.samples)}});
  }
  return table;
}

/// With one score for all images, a tag's average precision is its share of them.
inline std::string map_beside_guessing(const Evaluation& evaluation) {
  double guessing = 0;
  double absent = 0;
  for (const OutputValues& tag : evaluation.outputs) {
    const auto samples = static_cast<double>(TagScore(tag).at_half.samples);
    guessing += samples / static_cast<double>(tag.actual.size());
    absent += samples == 0 ? 1 : 0;
  }
  const auto tags = static_cast<double>(evaluation.outputs.size());
  const double map = evaluation.metrics.at("map");
  std::string line =
      text("mAP ", percent(map), ", where guessing scores ", percent(guessing / tags));
  if (absent == 0 || absent == tags) return line;
  return text(line, "; ", percent(map * tags / (tags - absent)), " without the ", absent,
              " of the tags that no image here has, which count as 0");
}

inline std::string precision_recall_chart(const OutputValues& tag) {
  const TagScore score(tag);
  html::SquareChart chart(0, 1);
  const double share =
      static_cast<double>(score.at_half.samples) / static_cast<double>(tag.actual.size());
  chart.add_guide({0, share}, {1, share});
  std::vector<html::SquareChart::Point> steps;
  double recall = 0;
  for (const ClassScore& point : score.curve) {
    if (point.recall() < recall + 0.002 && point.recall() < 1) continue;  // within a pixel
    steps.push_back({std::exchange(recall, point.recall()), point.precision()});
    steps.push_back({recall, point.precision()});
  }
  chart.add_line(steps);
  if (score.at_half.predictions > 0)
    chart.add_dot({score.at_half.recall(), score.at_half.precision()}, "s1", "at 0.5");
  return chart.svg(tag.name, "recall", "precision");
}

inline std::string tag_sections(const Evaluation& evaluation) {
  std::vector<double> shortfalls;
  for (const OutputValues& tag : evaluation.outputs) {
    const TagScore score(tag);
    shortfalls.push_back(score.curve.empty() ? -1 : 1 - score.average_precision);
  }
  std::vector<Index> order = descending_order(shortfalls);
  order.resize(std::min(order.size(), kMostCharts));
  std::string out =
      "<h2>Tags</h2><p>AP is the average precision. Precision and recall are those of giving a tag "
      "where its probability is above 0.5.</p>" +
      tag_rows(evaluation).as_html() +
      "<h2>Precision and recall</h2><p>The weakest tags first. The dot is at a probability of 0.5, "
      "and the dashed line is guessing.</p>";
  for (const Index tag : order) {
    if (shortfalls[tag] >= 0) out += precision_recall_chart(evaluation.outputs[tag]);
  }
  return out;
}

/// Each image is judged by the tag that it is most surely wrong about.
inline std::string worst_tag_mistakes(const Report& report, const Evaluation& evaluation) {
  std::vector<float> margins(report.test->size());
  std::vector<const OutputValues*> worst(margins.size());
  for (const OutputValues& tag : evaluation.outputs) {
    for (std::size_t i = 0; i < margins.size(); ++i) {
      const float margin = tag.actual[i] > 0.5F ? -tag.predicted[i] : tag.predicted[i];
      if (margin > margins[i]) std::tie(margins[i], worst[i]) = std::pair(margin, &tag);
    }
  }
  std::vector<Index> order = descending_order(margins);
  order.resize(std::min(order.size(), kMistakesShown));
  std::string figures;
  for (const Index i : order) {
    if (worst[i] == nullptr) break;
    const double probability = 1 / (1 + std::exp(-double{worst[i]->predicted[i]}));
    figures +=
        report.mistake(i, text(worst[i]->actual[i] > 0.5F ? "missed <b>" : "wrongly <b>",
                               html::escape(worst[i]->name), "</b> at ", percent(probability, 0)));
  }
  return mistakes_section("The images with the most confident wrong tag.", figures);
}

}  // namespace vit::detail
