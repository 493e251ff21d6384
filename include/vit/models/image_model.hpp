#pragma once

/// What a model knows about its inputs and outputs, besides its layers.

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "vit/image/colour.hpp"
#include "vit/image/image_file.hpp"
#include "vit/image/preprocessing.hpp"
#include "vit/models/config.hpp"
#include "vit/models/positions.hpp"
#include "vit/nn/loss.hpp"

namespace vit {

/// What a model's outputs mean. The names are transformers'.
enum class ProblemType : std::uint8_t { single_label, multi_label, regression };

constexpr std::array<std::string_view, 3> names_of(ProblemType /*type*/) {
  return {"single_label_classification", "multi_label_classification", "regression"};
}

inline std::vector<std::string> numbered_labels(Index classes) {
  std::vector<std::string> labels;
  for (Index label = 0; label < classes; ++label) labels.push_back(std::to_string(label));
  return labels;
}

struct ModelInfo {
  std::vector<std::string> labels{};  ///< by output
  ProblemType problem_type = ProblemType::single_label;
  std::optional<Preprocessing> preprocessing{};  ///< nothing if it is not known
  PositionFilter position_filter = PositionFilter::antialiased;
};

/// All that a model folder's JSON files say.
struct ModelDescription {
  ViTConfig config{.dropout = 0};  ///< at the size of the stored position table
  ModelInfo info{};
  ImageSize input_size{};
  /// A block's biases that the files lack, such as "attn.k". They are loaded as zeros.
  std::vector<std::string> absent_biases{};
  bool int8_weights = false;

  void drop_qkv_bias() { absent_biases = {"attn.q", "attn.k", "attn.v"}; }

  /// The home libraries take any size, and their convolution ignores what the patches leave.
  void set_input_size(ImageSize size) {
    input_size = size;
    config.drops_edges |= config.patch_size > 0 && (size.height % config.patch_size != 0 ||
                                                    size.width % config.patch_size != 0);
  }
};

/// A whole model, which goes from an image file to scores and saves itself. The `Trainer` reaches
/// all of this through `Layer::image_model`.
class ImageModel : public PerSampleLayer {
 public:
  /// Of the ViT in it.
  virtual const ViTConfig& config() const = 0;

  /// Each block's attention weights, [B, heads, N, N]: row i says where token i looks.
  std::vector<Tensor> get_attention_maps(const Tensor& images) const {
    std::vector<Tensor> maps;
    Tape tape = Tape::inference(&maps);
    forward(images, tape);
    return maps;
  }

  virtual bool has_head() const = 0;

  /// Changes the config's two rates, as for fine-tuning.
  virtual void set_dropout(double dropout, double drop_path) = 0;

  /// Makes training leave out this share of each image's patches, at random. It is not saved.
  virtual void set_patch_dropout(double share) {
    require(share == 0, "set_patch_dropout: this model's head needs every token");
  }
  virtual double patch_dropout() const { return 0; }

  /// Throws if what `save` writes would not open as this model.
  virtual void expect_savable() const = 0;
  void save(const Path& folder, DType dtype = DType::f32) const {
    expect_savable();
    create_folder(folder);
    write(folder, dtype);
  }

  const std::vector<std::string>& labels() const { return info_.labels; }
  virtual void set_labels(std::vector<std::string> labels) { info_.labels = std::move(labels); }
  ProblemType problem_type() const { return info_.problem_type; }
  void set_problem_type(ProblemType type) { info_.problem_type = type; }

  /// The scores of a batch of images, [B, classes].
  Tensor predict(const Tensor& images) const {
    require(has_head(), "predict: this model has no head; embed gives its embeddings");
    return scores(forward(images));
  }

  /// As transformers' pipeline gives them: a softmax; a sigmoid for multi-label models and for a
  /// single logit; the values themselves for regression. They are on the host.
  Tensor scores(const Tensor& logits) const {
    if (problem_type() == ProblemType::regression) return logits.to(Device::cpu());
    if (problem_type() == ProblemType::single_label && logits.dim(-1) > 1)
      return softmax(logits).to(Device::cpu());
    std::vector<float> values = logits.to_vector();
    for (float& value : values) value = 1 / (1 + std::exp(-value));
    return Tensor::from(values, logits.shape());
  }

  bool has_preprocessing() const {
    return info_.preprocessing && default_ != nullptr && !default_->contradicted;
  }

  const Preprocessing& preprocessing() const {
    expect_alive();
    if (!info_.preprocessing || default_->contradicted) {
      fail(
          "this model does not say how to resize and normalise its images; call "
          "set_preprocessing, or put its preprocessor_config.json in its folder, as "
          "AutoImageProcessor.from_pretrained(BASE_MODEL).save_pretrained(FOLDER) does");
    }
    return *info_.preprocessing;
  }

  /// `std::nullopt` says that it is not known.
  void set_preprocessing(const std::optional<Preprocessing>& settings) {
    if (settings) settings->checked("set_preprocessing", config().in_channels);
    info_.preprocessing = settings;
    default_ = std::make_unique<DefaultPreprocessing>();
  }
  void set_preprocessing(const Preprocessing& settings) {
    set_preprocessing(std::optional(settings));
  }

  /// An image as a batch of one, [1, C, H, W], by this model's own settings.
  Tensor preprocess(const ImageView& image) const {
    return preprocessing().input({image}, config().input_size());
  }

  /// The same for a file. A large JPEG is decoded only as finely as the model needs.
  Tensor preprocess(const Path& file) const {
    return preprocess_bytes(read_file(file, kMostImageFileBytes), text(file));
  }

  /// The same for a file's bytes. `source` names them in errors.
  Tensor preprocess_bytes(std::string_view bytes, const std::string& source = "the image") const {
    const Preprocessing& settings = preprocessing();
    const ImageSize size = config().input_size();
    const auto needed = [&](ImageSize whole) { return settings.size_needed(whole, size); };
    const ReducedImage image = decode_reduced(bytes, needed, settings.format_to_load(), source);
    try {
      return settings.input(image.view(), size);
    } catch (const Error& error) {
      fail(source, ": ", error.what());
    }
  }

  /// A new model takes pixels / 255 unless it is told otherwise. Its first training images can
  /// show that to be wrong, and it then has no preprocessing rather than a wrong one.
  bool assumes_plain_pixels() const { return default_->images_to_check > 0; }

  void check_training_images(const Tensor& images, bool are_the_last = false) const {
    if (!assumes_plain_pixels() || images.device().driver().is_recording()) return;
    default_->images_to_check -= are_the_last ? default_->images_to_check.load() : images.dim(0);
    for (const float value : images.backend().convert(images, DType::f32).to_vector()) {
      if (value < -0.25F || value > 1.25F) return default_->contradicted.store(true);  // past noise
    }
  }

  ModelInfo info() const {
    ModelInfo known = info_;
    if (!has_preprocessing()) known.preprocessing.reset();
    return known;
  }

  ParameterCount get_parameters_count() const { return count_parameters(parameters()); }
  ImageModel* image_model() final { return this; }

 protected:
  virtual void write(const Path& folder, DType dtype) const = 0;

  void assume_plain_pixels(int channels) {
    info_.preprocessing = Preprocessing::plain(channels);
    default_->images_to_check = 256;
  }

  /// Takes another model's labels and preprocessing.
  void share_info(const ImageModel& other) {
    info_ = other.info();
    default_->images_to_check = other.default_->images_to_check.load();
  }

  ModelInfo info_;

 private:
  struct DefaultPreprocessing {
    std::atomic<Index> images_to_check = 0;
    std::atomic<bool> contradicted = false;
  };

  std::unique_ptr<DefaultPreprocessing> default_ = std::make_unique<DefaultPreprocessing>();
};

}  // namespace vit
