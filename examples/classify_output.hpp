/// What `classify` prints and writes.
#pragma once

#include <algorithm>
#include <charconv>
#include <iomanip>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <span>
#include <string>

#include <vit/io/npy.hpp>
#include <vit/vit.hpp>

namespace examples {

struct AttentionFiles {
  vit::Path rollout;
  vit::Path heads;
};

/// One image's results. A model with no head has no logits.
struct Answer {
  const vit::Path& file;
  std::span<const float> embedding;
  std::span<const float> logits;
  std::span<const float> scores;
  std::optional<AttentionFiles> maps{};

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

  std::string operator()(const Answer& answer, const vit::VisionTransformer& model) const {
    const bool are_values = model.problem_type() == vit::ProblemType::regression;
    return json ? as_json(answer, model.labels(), are_values)
                : as_text(answer, model.labels(), are_values);
  }

 private:
  using Labels = std::vector<std::string>;

  std::string as_text(const Answer& answer, const Labels& labels, bool are_values) const {
    const auto shown = [](const vit::Path& path) { return vit::printable(vit::utf8(path)); };
    std::string out = shown(answer.file) + '\n';
    const auto add = [&](const std::string& score, std::size_t index) {
      out += vit::text(std::setw(9), score, "  ", vit::printable(labels[index]), '\n');
    };
    if (are_values) {
      for (std::size_t i = 0; i < answer.scores.size(); ++i) add(vit::text(answer.scores[i]), i);
    } else {
      for (const int index : answer.top(top)) add(vit::percent(answer.scores[index]), index);
    }
    if (logits) out += "  logits " + numbers(answer.logits, " ") + '\n';
    if (embedding) out += "  embedding " + numbers(answer.embedding, " ") + '\n';
    if (const auto& maps = answer.maps)
      out += vit::text("  rollout ", shown(maps->rollout), "\n  heads ", shown(maps->heads), '\n');
    return out;
  }

  std::string as_json(const Answer& answer, const Labels& labels, bool are_values) const {
    const auto quoted = [](const vit::Path& path) { return vit::json_string(vit::utf8(path)); };
    std::string out = R"({"file": )" + quoted(answer.file);
    if (are_values) {
      out += R"(, "values": [)" + numbers(answer.scores) + ']';
    } else {
      std::vector<std::string> best;
      for (const int index : answer.top(top)) {
        best.push_back(vit::text(R"({"index": )", index, R"(, "label": )",
                                 vit::json_string(labels[index]), R"(, "probability": )",
                                 numbers(answer.scores.subspan(index, 1)), '}'));
      }
      out += R"(, "top": [)" + vit::join(best) + ']';
    }
    if (logits) out += R"(, "logits": [)" + numbers(answer.logits) + ']';
    if (embedding) out += R"(, "embedding": [)" + numbers(answer.embedding) + ']';
    if (const auto& maps = answer.maps)
      out += R"(, "rollout": )" + quoted(maps->rollout) + R"(, "heads": )" + quoted(maps->heads);
    return out + "}\n";
  }
};

/// Writes NAME.npy with a row for each image, and NAME.files.txt with a line for each row.
class EmbeddingWriter {
 public:
  explicit EmbeddingWriter(vit::Path path)
      : path_(std::move(path)), names_(vit::Path(path_).replace_extension(".files.txt")) {}

  void add(const vit::Path& file, std::span<const float> embedding) {
    if (!rows_) rows_.emplace(path_, vit::NpyHeader::kFloat32, vit::Shape{std::ssize(embedding)});
    rows_->add(embedding.data(), embedding.size_bytes());
    const std::string name = vit::utf8(file);
    const bool needs_quotes = name.starts_with('"') || name != vit::printable(name);
    names_.write((needs_quotes ? vit::json_string(name) : name) + '\n');
  }

  void commit() {
    if (!rows_) return;  // earlier files are worth more than empty ones
    names_.finish();     // both are on the disk before either replaces an earlier file
    rows_->commit();
    names_.commit();
  }

 private:
  vit::Path path_;
  vit::AtomicFile names_;
  std::optional<vit::NpyWriter> rows_;
};

/// Writes NAME.rollout.png and NAME.heads.png for each image, and replaces no file.
class AttentionWriter {
 public:
  AttentionWriter(vit::Path folder, const vit::VisionTransformer& model,
                  const std::vector<vit::Path>& images)
      : folder_(std::move(folder)), model_(model) {
    const double gigabytes = vit::attention_map_bytes(model.config()) / 1e9;
    vit::require(gigabytes <= 4, "--attention: an image's maps would take ",
                 vit::decimals(gigabytes, 1), " GB; the limit is 4");
    vit::create_folder(folder_);
    for (const vit::Path& image : images) own_stems_.insert(image.stem());
  }

  /// True for one of a pair of files that `write` made.
  static bool is_a_map(const vit::Path& file) {
    const AttentionFiles pair = files_of(file.parent_path() / file.stem().stem());
    std::error_code ignored;
    return (file == pair.rollout && std::filesystem::exists(pair.heads, ignored)) ||
           (file == pair.heads && std::filesystem::exists(pair.rollout, ignored));
  }

  AttentionFiles write(const vit::Path& file) {
    const vit::ViTConfig& config = model_.config();
    const std::vector<vit::Tensor> maps = model_.get_attention_maps(model_.preprocess(file));
    const vit::Image image = as_seen(file);
    AttentionFiles files = unused_files(file);
    vit::save_png(vit::heat_map(image, vit::attention_rollout(maps, config)), files.rollout);

    const vit::Image half = vit::resize(image, {image.height() / 2, image.width() / 2});
    vit::save_png(vit::heat_maps_by_head(half, maps.back(), config), files.heads);
    return files;
  }

 private:
  /// The part of the image that the model saw, at 448 pixels or more.
  vit::Image as_seen(const vit::Path& file) const {
    const vit::Preprocessing& settings = model_.preprocessing();
    const vit::ImageSize input = model_.config().input_size();
    const vit::Index zoom = vit::ceil_div(448, std::max(input.height, input.width));
    const vit::ImageSize size(zoom * input.height, zoom * input.width);
    const vit::Image image = vit::load_image(file, settings.format_to_load());
    if (settings.resize == vit::ResizeMode::digit)
      return vit::resize(settings.fit(image, input), size);
    return settings.fit(image, size);
  }

  static AttentionFiles files_of(const vit::Path& stem) {
    return {vit::Path(stem) += ".rollout.png", vit::Path(stem) += ".heads.png"};
  }

  /// A name that is taken gets a number, but never so that it reads as another image's name.
  AttentionFiles unused_files(const vit::Path& image) {
    for (int& copy = copies_[image.stem()];;) {
      const vit::Path stem = ++copy == 1 ? image.stem() : image.stem() += vit::text('-', copy);
      AttentionFiles files = files_of(folder_ / stem);
      std::error_code ignored;  // writing will tell
      const bool taken = std::filesystem::exists(files.rollout, ignored) ||
                         std::filesystem::exists(files.heads, ignored);
      if (!taken && (copy == 1 || !own_stems_.contains(stem))) return files;
    }
  }

  vit::Path folder_;
  const vit::VisionTransformer& model_;
  std::set<vit::Path> own_stems_;
  std::map<vit::Path, int> copies_;
};

}  // namespace examples
