#pragma once

#include <set>

#include "vit/io/line_chart.hpp"
#include "vit/models/attention_maps.hpp"
#include "vit/train/report.hpp"
#include "vit/train/report_pictures.hpp"
#include "vit/train/scores.hpp"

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
figure { display: inline-block; width: 104px; margin: 0 8px 10px 0; font-size: 13px; vertical-align: top; overflow-wrap: anywhere }
img { display: block; width: 104px; border-radius: 4px } img[src^="data:image/png"] { image-rendering: pixelated }
</style></head><body>
)";

class ReportWriter {
 public:
  explicit ReportWriter(const Report& report) : report_(report) {}

  std::string page() const {
    std::string page = kReportHead + heading() + curves();
    if (report_.evaluation != nullptr) page += classes(*report_.evaluation);
    if (report_.train != nullptr && is_picture(report_.train->sample_shape())) page += inputs();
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

  const char* test_name() const { return report_.validating ? "validation" : "test"; }

  static Tensor sample(const Dataset& data, Index index) {
    return load_batch(data, {&index, 1}).images;
  }

  Image picture(const Tensor& sample) const {
    return as_picture(sample, report_.model != nullptr ? &report_.model->preprocessing() : nullptr);
  }

  std::string figure(const Dataset& data, Index index, const std::string& caption) const {
    return text("<figure title=\"", html::escape(data.name(index)), "\">",
                html::image(picture(sample(data, index)), data.name(index)), "<figcaption>",
                caption, "</figcaption></figure>\n");
  }

  std::string inputs() const {
    const auto row = [&](const Dataset& data) {
      std::string figures;
      const Index count = std::min<Index>(data.size(), 8);
      for (Index i = 0; i < count; ++i) {
        const Index index = i * data.size() / count;
        figures += figure(data, index, name(data.label(index)));
      }
      return figures;
    };
    std::string out =
        "<h2>As the model sees them</h2><p>Training pictures, with any augmentation.</p>" +
        row(*report_.train);
    if (report_.test != nullptr && is_picture(report_.test->sample_shape()))
      out += text("<p>Pictures of the ", test_name(),
                  " set. Check that what matters has not been cut off.</p>", row(*report_.test));
    return out;
  }

  std::string heading() const {
    std::string out = "<h1>Training report</h1><dl>";
    if (const Evaluation* scores = report_.evaluation) {
      out = text("<h1>", report_.validating ? "Validation" : "Test", " accuracy ",
                 percent(scores->accuracy), "</h1><dl><dt>last epoch</dt><dd>",
                 accuracy_beside_guessing(*scores), "</dd>");
    }
    if (report_.validating && !report_.history.empty()) {
      const EpochMetrics& best = best_epoch(report_.history);
      out += text("<dt>best epoch</dt><dd>", best.epoch, ", balanced ",
                  percent(best.test_balanced_accuracy.value_or(0)), "</dd>");
    }
    for (const auto& [key, value] : report_.facts) {
      out += text("<dt>", html::escape(key), "</dt><dd>", html::escape(value), "</dd>");
    }
    double seconds = 0;
    for (const EpochMetrics& epoch : report_.history) seconds += epoch.seconds;
    return out + text("<dt>time</dt><dd>", duration(seconds), " of training</dd></dl>\n");
  }

  std::string curves() const {
    std::vector<html::Series> loss{{"train", {}}, {report_.validating ? "val" : "test", {}}};
    std::vector<html::Series> accuracy = loss;
    for (const EpochMetrics& epoch : report_.history) {
      loss[0].values.push_back(epoch.train_loss);
      accuracy[0].values.push_back(100 * epoch.train_accuracy);
      if (epoch.test_loss) loss[1].values.push_back(*epoch.test_loss);
      if (epoch.test_accuracy) accuracy[1].values.push_back(100 * *epoch.test_accuracy);
    }
    return "<h2>Curves</h2><p>Training figures include any augmentation, dropout and label "
           "smoothing, so they can be the worse ones.</p>" +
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
      out += text("<td>", score.samples == 0 ? "no samples" : percent(score.recall(), 1),
                  "</td><td>", percent(score.precision(), 1), "</td></tr>\n");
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
      figures += figure(*report_.test, index,
                        text("<b>", name(wrong.label), "</b>, taken for ", name(wrong.predicted),
                             " at ", percent(wrong.confidence, 0)));
    }
    return "<h2>Worst mistakes</h2><p>" +
           (figures.empty() ? "None.</p>"
                            : "The wrong answers with the highest loss.</p>" + figures);
  }

  /// The first image of each of a few classes, in each of the last few blocks.
  std::string attention(const VisionTransformer& model) const {
    if (attention_map_bytes(model.config()) > 1e9)
      return "<h2>Attention</h2><p>Left out: a picture's maps would take more than 1 GB.</p>";
    const int depth = model.config().depth;
    const int first_block = std::max(depth - 6, 0);
    std::string out =
        "<h2>Attention</h2><p>Where the pooled tokens look in each block, averaged over the "
        "heads.</p>"
        "<div class='wide'><table class='pictures'><tr><th></th><th>image</th>";
    for (int block = first_block; block < depth; ++block) out += text("<th>block ", block, "</th>");
    out += "</tr>\n";

    std::set<std::int32_t> shown;
    for (Index index = 0; index < report_.test->size() && shown.size() < 5; ++index) {
      const std::int32_t label = report_.test->label(index);
      if (!shown.insert(label).second) continue;
      const Tensor input = sample(*report_.test, index);
      const std::vector<Tensor> maps = model.get_attention_maps(input);
      const Image image = picture(input);
      out += text("<tr><th>", name(label), "</th><td>",
                  html::image(image, report_.test->name(index)), "</td>");
      for (int block = first_block; block < depth; ++block) {
        const PatchWeights weights =
            block_attention(maps[block], {0, model.config().num_heads}, model.config());
        out += text("<td>",
                    html::image(heat_map(image, weights, Filter::nearest),
                                text("attention in block ", block)),
                    "</td>");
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
