#pragma once

#include <concepts>
#include <memory>

#include "vit/models/vision_transformer.hpp"
#include "vit/nn/weights.hpp"

#ifdef VIT_DEFINE_MODELS
#include "vit/models/families/timm.hpp"
#endif

namespace vit {

/// A ViT with a head of your own, which gets all of its tokens [B, N, D]. It is saved as one file,
/// and loading needs nothing but that and the head's code.
class BackboneWithHead final : public ImageModel {
 public:
  /// The backbone loses any classifier of its own.
  template <std::derived_from<Layer> OwnHead>
  BackboneWithHead(VisionTransformer backbone, OwnHead head)
      : BackboneWithHead(std::move(backbone), std::make_unique<OwnHead>(std::move(head))) {}

  /// `make_head(config)` builds the head as it was, for a backbone of that config.
  template <std::invocable<const ViTConfig&> Make>
  static BackboneWithHead load(const Path& folder, const Make& make_head) {
    return read(folder, [&](const ViTConfig& config) -> std::unique_ptr<Layer> {
      return std::make_unique<decltype(make_head(config))>(make_head(config));
    });
  }

  VisionTransformer& backbone() { return backbone_; }
  Layer& head() {
    expect_alive();
    return *head_;
  }

  const ViTConfig& config() const override { return backbone_.config(); }
  bool has_head() const override { return true; }
  void set_dropout(double dropout, double drop_path) override {
    backbone_.set_dropout(dropout, drop_path);
  }
  void expect_savable() const override {
    backbone_.expect_savable();
    require(!backbone_.has_head(), "BackboneWithHead: its backbone has been given a second head");
  }

 protected:
  Tensor on_forward(const Tensor& images, Tape& tape) const override {
    if (tape.records()) check_training_images(images);
    return head_->forward(backbone_.forward_features(images, tape), tape);
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const Tensor d_tokens = head_->backward(dy, tape);
    tape.report_finished(*this, *head_);
    const auto backbone_reports = tape.delegate_reports(*this, backbone_);
    return backbone_.backward_features(d_tokens, tape);
  }

  void list_members(const Members& members) override {
    members.add("backbone", backbone_);
    members.add("head", *head_);
  }

  VIT_API void write(const Path& folder, DType dtype) const override;

 private:
  BackboneWithHead(VisionTransformer backbone, std::unique_ptr<Layer> head)
      : backbone_(std::move(backbone)), head_(std::move(head)) {
    backbone_.reset_head({});
    share_info(backbone_);
    to(backbone_.device());
    if (backbone_.precision() != DType::f32) set_precision(backbone_.precision());
  }

  VIT_API static BackboneWithHead read(
      const Path& folder, FunctionRef<std::unique_ptr<Layer>(const ViTConfig&)> make_head);

  VisionTransformer backbone_;
  std::unique_ptr<Layer> head_;
};

#ifdef VIT_DEFINE_MODELS

// With no config.json, nothing takes such a model for one of timm's. Its description is in the
// metadata of its one file.
inline constexpr const char* kBackboneKey = "vit.backbone";

VIT_API void BackboneWithHead::write(const Path& folder, DType dtype) const {
  require(!std::filesystem::exists(folder / kConfigFile), folder,
          " holds a model of another kind; choose another folder");
  AtomicFile file(folder / kWeightsFile);
  write_safetensors(
      file, named_weights(merged_parameters(*this)),
      {{"format", "pt"}, {kBackboneKey, to_text(detail::write_timm_config(config(), info()))}},
      dtype);
  file.commit();
}

VIT_API BackboneWithHead BackboneWithHead::read(
    const Path& folder, FunctionRef<std::unique_ptr<Layer>(const ViTConfig&)> make_head) {
  const SafetensorsFile file(folder / kWeightsFile);
  const std::string source = text(file.path());
  require(file.metadata().contains(kBackboneKey), source, " is not a backbone with a head");
  const Json json = parse_json(file.metadata().at(kBackboneKey), source);
  ModelDescription description = detail::read_timm_config({json, source});
  const ViTConfig& config = description.config.checked(source);
  const Index described = VisionTransformer::outline(config).get_parameters_count().total;
  require(std::cmp_less_equal(2 * described, std::filesystem::file_size(file.path())), source,
          " is too small for the ", described, " parameters that it describes");

  std::vector<std::string> labels = std::exchange(description.info.labels, {});
  BackboneWithHead model(VisionTransformer::uninitialized(config, description.info),
                         make_head(config));
  model.set_labels(std::move(labels));
  model.set_problem_type(description.info.problem_type);
  load_weights(model, file.path());
  return model;
}

#endif

}  // namespace vit
