#pragma once

#include <set>

#include "vit/io/line_chart.hpp"
#include "vit/train/progress.hpp"
#include "vit/train/report.hpp"
#include "vit/train/report_pictures.hpp"

namespace vit {
namespace detail {

inline constexpr const char* kReportHead = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Training report</title><style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 960px; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.8em 0 .2em } h2 + p { margin-top: 0; color: #5b6675 }
dl { display: grid; grid-template-columns: max-content auto; gap: .1em 1.2em } dt { color: #5b6675 } dd { margin: 0 }
svg { width: 470px; max-width: 100%; font-size: 12px; fill: #5b6675 }
svg .title { font-size: 15px; font-weight: 600; fill: #1c2430 } .grid { stroke: #e2e6ec }
.end { text-anchor: end } .middle { text-anchor: middle } .s0 { color: #2563c9 } .s1 { color: #d9590a }
polyline { fill: none; stroke: currentColor; stroke-width: 2 } circle, text.s0, text.s1 { fill: currentColor }
.wide { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .25em .6em; text-align: right } th { color: #5b6675; font-weight: 600 }
.pictures th { text-align: center } .pictures td { padding: 3px }
figure { display: inline-block; width: 104px; margin: 0 8px 10px 0; font-size: 13px; vertical-align: top }
img { display: block; width: 104px; image-rendering: pixelated; border-radius: 4px }
</style></head><body>
)";

class ReportWriter {
 public:
  explicit ReportWriter(const Report& report) : report_(report) {}

  std::string page() const {
    std::string page = kReportHead + heading() + curves();
    if (report_.evaluation != nullptr) page += classes(*report_.evaluation);
    if (report_.evaluation != nullptr && report_.test != nullptr &&
        is_picture(report_.test->sample_shape())) {
      page += mistakes(*report_.evaluation);
      if (report_.model != nullptr) page += attention(*report_.model);
    }
    return page + "</body></html>\n";
  }

 private:
  std::string name(std::size_t label) const {
    return label < report_.class_names.size() ? html::escape(report_.class_names[label])
                                              : text(label);
  }

  Tensor sample(Index index) const { return load_batch(*report_.test, {&index, 1}).images; }

  std::string heading() const {
    std::string out =
        report_.evaluation != nullptr
            ? text("<h1>Test accuracy ", percent(report_.evaluation->accuracy), "</h1><dl>")
            : "<h1>Training report</h1><dl>";
    for (const auto& [key, value] : report_.facts) {
      out += text("<dt>", html::escape(key), "</dt><dd>", html::escape(value), "</dd>");
    }
    double seconds = 0;
    for (const EpochMetrics& epoch : report_.history) seconds += epoch.seconds;
    return out + text("<dt>time</dt><dd>", duration(seconds), " of training</dd></dl>\n");
  }

  std::string curves() const {
    std::vector<html::Series> loss{{"train", {}}, {"test", {}}};
    std::vector<html::Series> accuracy = loss;
    for (const EpochMetrics& epoch : report_.history) {
      loss[0].values.push_back(epoch.train_loss);
      accuracy[0].values.push_back(100 * epoch.train_accuracy);
      if (epoch.test_loss) loss[1].values.push_back(*epoch.test_loss);
      if (epoch.test_accuracy) accuracy[1].values.push_back(100 * *epoch.test_accuracy);
    }
    return "<h2>Curves</h2><p>Training figures include any augmentation, dropout and label "
           "smoothing, "
           "so they can be worse than the test figures.</p>" +
           html::line_chart("Loss", "epoch", loss) +
           html::line_chart("Accuracy, %", "epoch", accuracy) + '\n';
  }

  /// Past a few dozen classes a matrix is unreadable, and only the scores are shown.
  std::string classes(const Evaluation& evaluation) const {
    const std::size_t count = evaluation.classes.size();
    const auto matrix =
        count <= 40 ? evaluation.confusion_matrix() : std::vector<std::vector<Index>>{};
    std::string out =
        matrix.empty()
            ? "<h2>Classes</h2>"
            : "<h2>Confusion matrix</h2><p>A row is a true class, and a column a prediction.</p>";
    out += "<div class='wide'><table><tr><th></th>";
    for (std::size_t column = 0; column < matrix.size(); ++column)
      out += "<th>" + name(column) + "</th>";
    out += "<th>recall</th><th>precision</th></tr>\n";
    for (std::size_t row = 0; row < count; ++row) {
      const ClassScore& score = evaluation.classes[row];
      out += "<tr><th>" + name(row) + "</th>";
      for (std::size_t column = 0; column < matrix.size(); ++column) {
        out += matrix_cell(matrix[row][column], score.samples, row == column);
      }
      out += text("<td>", percent(score.recall(), 1), "</td><td>", percent(score.precision(), 1),
                  "</td></tr>\n");
    }
    return out + "</table></div>\n";
  }

  static std::string matrix_cell(Index count, Index of, bool correct) {
    if (count == 0) return "<td>·</td>";
    const double share = static_cast<double>(count) / static_cast<double>(of);
    const double strength = correct ? 0.3 * share : std::min(2 * std::sqrt(share), 0.8);
    return text("<td style='background:rgba(", correct ? "37,99,201," : "217,89,10,",
                decimals(strength, 2), ")'>", count, "</td>");
  }

  std::string mistakes(const Evaluation& evaluation) const {
    std::string figures;
    for (const Index index : evaluation.worst_mistakes(24)) {
      const Prediction& wrong = evaluation.predictions[index];
      figures +=
          text("<figure>", picture(sample(index), text("test image ", index)), "<figcaption><b>",
               name(wrong.label), "</b>, taken for ", name(wrong.predicted), " at ",
               percent(wrong.confidence, 0), "</figcaption></figure>\n");
    }
    return "<h2>Worst mistakes</h2><p>" +
           (figures.empty() ? "None.</p>"
                            : "The wrong answers with the highest loss.</p>" + figures);
  }

  /// The first image of each of a few classes, in each of the last few blocks.
  std::string attention(const VisionTransformer& model) const {
    const int depth = model.config().depth;
    const int first_block = std::max(depth - 6, 0);
    std::string out =
        "<h2>Attention</h2><p>Where the class token looks in each block, averaged over the "
        "heads.</p>"
        "<div class='wide'><table class='pictures'><tr><th></th><th>image</th>";
    for (int block = first_block; block < depth; ++block) out += text("<th>block ", block, "</th>");
    out += "</tr>\n";

    std::set<std::int32_t> shown;
    for (Index index = 0; index < report_.test->size() && shown.size() < 5; ++index) {
      const std::int32_t label = report_.test->label(index);
      if (!shown.insert(label).second) continue;
      const Tensor image = sample(index);
      const std::vector<Tensor> maps = model.get_attention_maps(image);
      out += text("<tr><th>", name(label), "</th><td>", picture(image, text("test image ", index)),
                  "</td>");
      for (int block = first_block; block < depth; ++block) {
        out +=
            "<td>" +
            picture(image, text("attention in block ", block), class_token_attention(maps[block])) +
            "</td>";
      }
      out += "</tr>\n";
    }
    return out + "</table></div>\n";
  }

  const Report& report_;
};

}  // namespace detail

VIT_API std::string report_html(const Report& report) {
  return detail::ReportWriter(report).page();
}

}  // namespace vit
