#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "vit/data/batch.hpp"
#include "vit/models/image_model.hpp"
#include "vit/report/html.hpp"
#include "vit/report/metrics.hpp"

#ifdef VIT_DEFINE_TRAIN
#include "vit/core/format.hpp"
#include "vit/models/attention_maps.hpp"
#include "vit/report/line_chart.hpp"
#include "vit/report/sample_images.hpp"
#endif

namespace vit {

/// Names and values that describe a run.
using Facts = std::vector<std::pair<std::string, std::string>>;

/// What a report is made from. A section whose inputs are null is left out.
struct Report {
  Facts facts{};
  History history{};
  const Dataset* train = nullptr;
  const Dataset* test = nullptr;
  const Evaluation* evaluation = nullptr;  ///< on `test`
  const ImageModel* model = nullptr;
  bool validating = false;  ///< whether `test` is a validation set

  /// As HTML.
  std::string class_name(std::size_t label) const {
    return label < class_names.size() ? html::escape(class_names[label]) : text(label);
  }

  /// A sample as the model sees it, over a caption in HTML.
  VIT_API std::string figure(const Dataset& data, Index index, const std::string& caption) const;
  /// The same for a test sample that the model got wrong, with the name of its file.
  std::string mistake(Index index, const std::string& caption) const {
    return figure(*test, index,
                  text(caption, "<br><small>", html::escape(test->name(index)), "</small>"));
  }
  VIT_API Image image_of(const Tensor& sample) const;

  /// The data's, and after those any more that the model has.
  std::vector<std::string> class_names = [&] {
    std::vector<std::string> names =
        model != nullptr ? model->labels() : std::vector<std::string>{};
    const auto own = train != nullptr ? train->class_names() : std::vector<std::string>{};
    names.resize(std::max(names.size(), own.size()));
    std::ranges::copy(own, names.begin());
    return names;
  }();
};

/// One HTML page with no scripts and no links: the facts, the curves, the task's own sections, some
/// inputs, and the attention.
VIT_API std::string report_html(const Report& report, const std::string& title,
                                const std::string& task_sections);

#ifdef VIT_DEFINE_TRAIN

namespace detail {

inline constexpr const char* kReportHead = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Training report</title><style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 960px; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.8em 0 .2em } h2 + p { margin-top: 0; color: #5b6675 }
dl { display: grid; grid-template-columns: max-content auto; gap: .1em 1.2em } dt { color: #5b6675 } dd { margin: 0; overflow-wrap: anywhere }
svg { width: 470px; max-width: 100%; font-size: 12px; fill: #5b6675 }
svg.square { width: 310px } small { color: #5b6675 } .dot { opacity: .55 } .guide { stroke: #8a94a3; stroke-dasharray: 4 }
svg .title { font-size: 15px; font-weight: 600; fill: #1c2430 } .grid { stroke: #e2e6ec }
.end { text-anchor: end } .middle { text-anchor: middle } .s0 { color: #2563c9 } .s1 { color: #d9590a }
polyline { fill: none; stroke: currentColor; stroke-width: 2 } circle, text.s0, text.s1 { fill: currentColor }
.wide { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .25em .6em; text-align: right } th { color: #5b6675; font-weight: 600 }
.images th { text-align: center } .images td { padding: 3px }
figure { display: inline-block; width: 104px; margin: 0 8px 10px 0; font-size: 13px; vertical-align: top; overflow-wrap: anywhere }
img { display: block; width: 104px; border-radius: 4px } img[src^="data:image/png"] { image-rendering: pixelated }
</style></head><body>
)";

inline constexpr std::size_t kMistakesShown = 24;

inline std::string mistakes_section(const char* which, const std::string& figures) {
  return text("<h2>Worst mistakes</h2><p>", figures.empty() ? "None." : which, "</p>", figures);
}

class ReportWriter {
 public:
  explicit ReportWriter(const Report& report) : report_(report) {}

  std::string page(const std::string& title, const std::string& task_sections) const {
    std::string page = kReportHead + heading(title) + curves() + task_sections;
    if (shows(report_.train)) page += inputs();
    if (shows(report_.test) && report_.model != nullptr) page += attention(*report_.model);
    return page + "</body></html>\n";
  }

 private:
  static bool shows(const Dataset* data) {
    return data != nullptr && is_image(data->sample_shape());
  }

  std::string caption(const Dataset& data, Index index) const {
    return data.target_shape() ? "" : report_.class_name(data.label(index));
  }

  std::string heading(const std::string& title) const {
    std::string out = "<h1>" + html::escape(title) + "</h1><dl>";
    for (const auto& [key, value] : report_.facts)
      out += text("<dt>", html::escape(key), "</dt><dd>", html::escape(value), "</dd>");
    double seconds = 0;
    for (const EpochMetrics& epoch : report_.history) seconds += epoch.seconds;
    return out + text("<dt>time</dt><dd>", duration(seconds), " of training</dd></dl>\n");
  }

  std::string curves() const {
    const std::vector<html::Series> empty{{"train", {}}, {report_.validating ? "val" : "test", {}}};
    std::vector<html::Series> loss = empty;
    std::map<std::string, std::vector<html::Series>> metrics;
    for (const EpochMetrics& epoch : report_.history) {
      loss[0].values.push_back(epoch.train_loss);
      if (epoch.test_loss) loss[1].values.push_back(*epoch.test_loss);
      for (const int side : {0, 1}) {
        for (const auto& [name, value] : side == 0 ? epoch.train : epoch.test)
          metrics.try_emplace(name, empty).first->second[side].values.push_back(value);
      }
    }
    std::string out =
        "<h2>Curves</h2><p>Training figures include any augmentation, dropout and label "
        "smoothing, so they can be the worse ones.</p>" +
        html::line_chart("loss", "epoch", loss);
    for (const auto& [name, series] : metrics) out += html::line_chart(name, "epoch", series);
    return out + '\n';
  }

  std::string inputs() const {
    const auto row = [&](const Dataset& data) {
      std::string figures;
      const Index count = std::min<Index>(data.size(), 8);
      for (Index i = 0; i < count; ++i) {
        const Index index = i * data.size() / count;
        figures += report_.figure(data, index, caption(data, index));
      }
      return figures;
    };
    std::string out =
        "<h2>As the model sees them</h2><p>Training images, with any augmentation.</p>" +
        row(*report_.train);
    if (shows(report_.test))
      out += text("<p>Images of the ", report_.validating ? "validation" : "test",
                  " set. Check that what matters has not been cut off.</p>", row(*report_.test));
    return out;
  }

  /// The first image of each of a few classes, in each of the last few blocks.
  std::string attention(const ImageModel& model) const {
    if (attention_map_bytes(model.config()) > 1e9)
      return "<h2>Attention</h2><p>Left out: an image's maps would take more than 1 GB.</p>";
    const int depth = model.config().depth;
    const int first_block = std::max(depth - 6, 0);
    std::string out =
        "<h2>Attention</h2><p>Where the pooled tokens look in each block, averaged over the "
        "heads.</p>"
        "<div class='wide'><table class='images'><tr><th></th><th>image</th>";
    for (int block = first_block; block < depth; ++block) out += text("<th>block ", block, "</th>");
    out += "</tr>\n";

    std::set<Index> shown;
    for (Index index = 0; index < report_.test->size() && shown.size() < 5; ++index) {
      const bool has_labels = !report_.test->target_shape();
      if (!shown.insert(has_labels ? report_.test->label(index) : index).second) continue;
      const Tensor input = load_batch(*report_.test, {&index, 1}).images;
      const std::vector<Tensor> maps = model.get_attention_maps(input);
      const Image image = report_.image_of(input);
      out += text("<tr><th>", caption(*report_.test, index), "</th><td>",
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

VIT_API Image Report::image_of(const Tensor& sample) const {
  const bool known = model != nullptr && model->has_preprocessing();
  return detail::as_image(sample, known ? &model->preprocessing() : nullptr);
}

VIT_API std::string Report::figure(const Dataset& data, Index index,
                                   const std::string& caption) const {
  return text("<figure title=\"", html::escape(data.name(index)), "\">",
              html::image(image_of(load_batch(data, {&index, 1}).images), data.name(index)),
              "<figcaption>", caption, "</figcaption></figure>\n");
}

VIT_API std::string report_html(const Report& report, const std::string& title,
                                const std::string& task_sections) {
  return detail::ReportWriter(report).page(title, task_sections);
}

#endif

}  // namespace vit
