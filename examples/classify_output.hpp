/// What `classify` prints and writes.
#pragma once

#include <algorithm>
#include <charconv>
#include <iomanip>
#include <numeric>
#include <set>
#include <span>
#include <string>

#include <vit/vit.hpp>

namespace examples {

/// One picture's results. A model with no head has no logits.
struct Answer {
  const vit::Path& file;
  std::span<const float> embedding;
  std::span<const float> logits;
  std::span<const float> probabilities;

  std::vector<int> top(std::size_t count) const {
    std::vector<int> classes(logits.size());
    std::iota(classes.begin(), classes.end(), 0);
    std::stable_sort(classes.begin(), classes.end(),
                     [&](int a, int b) { return logits[a] > logits[b]; });
    classes.resize(std::min(count, classes.size()));
    return classes;
  }
};

/// The fewest digits that read back as these very floats.
inline std::string numbers(std::span<const float> values, const char* separator = ", ") {
  std::string all;
  for (const float value : values) {
    std::array<char, 32> digits{};
    all.append(all.empty() ? "" : separator)
        .append(digits.data(),
                std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
  }
  return all;
}

struct AnswerFormat {
  std::size_t top = 5;
  bool json = false;
  bool logits = false;
  bool embedding = false;

  std::string operator()(const Answer& answer, const std::vector<std::string>& labels) const {
    return json ? as_json(answer, labels) : as_text(answer, labels);
  }

 private:
  std::string as_text(const Answer& answer, const std::vector<std::string>& labels) const {
    std::string out = vit::printable(vit::utf8(answer.file)) + '\n';
    for (const int index : answer.top(top))
      out += vit::text(std::setw(9), vit::percent(answer.probabilities[index]), "  ",
                       vit::printable(labels[index]), '\n');
    if (logits) out += "  logits " + numbers(answer.logits, " ") + '\n';
    if (embedding) out += "  embedding " + numbers(answer.embedding, " ") + '\n';
    return out;
  }

  std::string as_json(const Answer& answer, const std::vector<std::string>& labels) const {
    std::vector<std::string> best;
    for (const int index : answer.top(top)) {
      best.push_back(vit::text(R"({"index": )", index, R"(, "label": )",
                               vit::json_string(labels[index]), R"(, "probability": )",
                               numbers(answer.probabilities.subspan(index, 1)), '}'));
    }
    std::string out = vit::text(R"({"file": )", vit::json_string(vit::utf8(answer.file)),
                                R"(, "top": [)", vit::join(best), ']');
    if (logits) out += R"(, "logits": [)" + numbers(answer.logits) + ']';
    if (embedding) out += R"(, "embedding": [)" + numbers(answer.embedding) + ']';
    return out + "}\n";
  }
};

/// A NumPy file of fp32 [rows, width] that grows a row at a time.
class NpyWriter {
 public:
  NpyWriter(const vit::Path& path, vit::Index width) : file_(path), width_(width) {
    write_header();
  }

  void add(std::span<const float> row) {
    file_.write(row.data(), row.size_bytes());
    ++rows_;
  }

  void commit() {
    if (rows_ == 0) return;  // an earlier file is worth more than an empty one
    file_.rewind();
    write_header();
    file_.commit();
  }

 private:
  void write_header() {
    std::string header("\x93NUMPY\x01\x00\x76\x00", 10);  // version 1.0, and 118 bytes more
    header += vit::text("{'descr': '<f4', 'fortran_order': False, 'shape': (", rows_, ", ", width_,
                        "), }");
    header.resize(127, ' ');
    file_.write(header + '\n');
  }

  vit::AtomicFile file_;
  vit::Index width_;
  vit::Index rows_ = 0;
};

/// Writes NAME.rollout.png and NAME.heads.png for each picture.
class AttentionWriter {
 public:
  AttentionWriter(vit::Path folder, const vit::VisionTransformer& model)
      : folder_(std::move(folder)), model_(model) {
    const double gigabytes = vit::attention_map_bytes(model.config()) / 1e9;
    vit::require(gigabytes <= 4, "--attention: a picture's maps would take ",
                 vit::decimals(gigabytes, 1), " GB; the limit is 4");
    vit::create_folder(folder_);
  }

  void write(const vit::Path& file, const vit::Tensor& input) {
    const vit::ViTConfig& config = model_.config();
    const std::vector<vit::Tensor> maps = model_.get_attention_maps(input);
    const vit::Image picture = as_seen(file);
    const vit::Path stem = unused_stem(file);
    vit::save_png(vit::heat_map(picture, vit::attention_rollout(maps, config)),
                  vit::Path(stem) += ".rollout.png");

    const vit::Image half = vit::resize(picture, {picture.height() / 2, picture.width() / 2});
    vit::save_png(vit::heat_maps_by_head(half, maps.back(), config),
                  vit::Path(stem) += ".heads.png");
  }

 private:
  /// The part of the picture that the model saw, at 448 pixels or more.
  vit::Image as_seen(const vit::Path& file) const {
    const vit::Preprocessing& settings = model_.preprocessing();
    const vit::ImageSize input = model_.config().input_size();
    const vit::Index zoom = vit::ceil_div(448, std::max(input.height, input.width));
    const vit::ImageSize size(zoom * input.height, zoom * input.width);
    const vit::Image picture = vit::load_image(file, settings.format_to_load());
    if (settings.resize == vit::ResizeMode::digit)
      return vit::resize(settings.fit(picture, input), size);
    return settings.fit(picture, size);
  }

  /// Pictures from several folders can have one name.
  vit::Path unused_stem(const vit::Path& file) {
    vit::Path stem = file.stem();
    for (int copy = 2; !stems_.insert(stem).second; ++copy)
      stem = file.stem() += vit::text('-', copy);
    return folder_ / stem;
  }

  vit::Path folder_;
  const vit::VisionTransformer& model_;
  std::set<vit::Path> stems_;
};

}  // namespace examples
