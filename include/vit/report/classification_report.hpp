#pragma once

/// Classification's sections of the report.

#include "vit/report/report.hpp"
#include "vit/report/scores.hpp"

namespace vit::detail {

inline std::string matrix_cell(Index count, Index of, bool correct) {
  if (count == 0) return "<td>·</td>";
  const double share = static_cast<double>(count) / static_cast<double>(of);
  const double strength = correct ? 0.3 * share : std::min(2 * std::sqrt(share), 0.8);
  return text("<td style='background:rgba(", correct ? "37,99,201," : "217,89,10,",
              decimals(strength, 2), ")'>", count, "</td>");
}

/// Past a few dozen classes a matrix is unreadable, and only the scores are shown.
inline std::string class_table(const Report& report, const Evaluation& evaluation) {
  const std::size_t count = evaluation.classes.size();
  const auto matrix =
      count <= 40 ? evaluation.confusion_matrix() : std::vector<std::vector<Index>>{};
  std::string out =
      matrix.empty()
          ? "<h2>Classes</h2>"
          : "<h2>Confusion matrix</h2><p>A row is a true class, and a column a prediction.</p>";
  out += "<div class='wide'><table><tr><th></th>";
  for (std::size_t column = 0; column < matrix.size(); ++column)
    out += "<th>" + report.class_name(column) + "</th>";
  out += "<th>recall</th><th>precision</th></tr>\n";
  for (std::size_t row = 0; row < count; ++row) {
    const ClassScore& score = evaluation.classes[row];
    out += "<tr><th>" + report.class_name(row) + "</th>";
    for (std::size_t column = 0; column < matrix.size(); ++column) {
      out += matrix_cell(matrix[row][column], score.samples, row == column);
    }
    out += text("<td>", score.samples == 0 ? "no samples" : percent(score.recall(), 1), "</td><td>",
                percent(score.precision(), 1), "</td></tr>\n");
  }
  return out + "</table></div>\n";
}

inline std::string worst_mistakes(const Report& report, const Evaluation& evaluation) {
  std::string figures;
  for (const Index index : evaluation.worst_mistakes(kMistakesShown)) {
    const Prediction& wrong = evaluation.predictions[index];
    figures += report.mistake(
        index, text("<b>", report.class_name(wrong.label), "</b>, taken for ",
                    report.class_name(wrong.predicted), " at ", percent(wrong.confidence, 0)));
  }
  return mistakes_section("The wrong answers with the highest loss.", figures);
}

}  // namespace vit::detail
