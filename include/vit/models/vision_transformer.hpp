#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "vit/models/encoder.hpp"
#include "vit/models/head.hpp"
#include "vit/models/image_model.hpp"
#include "vit/models/model_files.hpp"
#include "vit/models/stem.hpp"
#include "vit/nn/inference.hpp"
#include "vit/nn/lora.hpp"

#ifdef VIT_DEFINE_MODELS
#include "vit/nn/structure.hpp"
#endif

namespace vit {

/// The Vision Transformer of Dosovitskiy et al.: a stem, an encoder and a head, from images
/// [B, C, H, W] to logits [B, classes], or with no head to embeddings. It is final because `save`
/// tells timm that the weights are those of exactly this architecture.
class VisionTransformer final : public ImageModel {
 public:
  VIT_API explicit VisionTransformer(const ViTConfig& config = {});
  // Out of line, so that a user's file compiles none of the layers.
  VIT_API ~VisionTransformer() override;
  VIT_API VisionTransformer(VisionTransformer&&) noexcept;
  VIT_API VisionTransformer& operator=(VisionTransformer&&) noexcept;

  /// Opens a folder that `save` wrote, or one of timm's or of transformers'. Of CLIP and SigLIP it
  /// takes the image tower. A folder with a PEFT adapter needs `options.base_model`.
  static VisionTransformer load(const Path& folder, const LoadOptions& options = {}) {
    return read(ModelFiles(folder), options);
  }

  /// The same from the bytes of those files, which are not needed afterwards.
  static VisionTransformer from_memory(const FilesInMemory& files,
                                       const LoadOptions& options = {}) {
    return read(ModelFiles(files), options);
  }

  /// A model of this description whose weights are still to be read.
  VIT_API static VisionTransformer uninitialized(const ViTConfig& config, const ModelInfo& info);

  /// The layers and their shapes with no memory behind them, to count and to compare.
  VIT_API static VisionTransformer outline(const ViTConfig& config);

  /// The same model with weights of its own, and no gradients.
  VIT_API VisionTransformer clone() const;

  /// What the head sees, [B, feature_dim].
  Tensor embed(const Tensor& images) const {
    Tape tape = Tape::inference();
    return run(images, Output::embedding, tape);
  }

  struct Outputs {
    Tensor embedding;
    Tensor logits;  ///< undefined if the model has no head
  };

  /// `embed` and `forward`. They share one pass, unless the model is distilled.
  Outputs embed_and_forward(const Tensor& images) const {
    const Tensor embedding = embed(images);
    if (!has_head()) return {embedding, {}};
    if (head_.second_classifier) return {embedding, forward(images)};
    const Backend& ops = embedding.backend();
    return {embedding,
            head().forward(config_.cosine_head ? ops.l2_normalize(embedding) : embedding)};
  }

  /// All tokens, [B, N, D], after the last norm. `Pooling::mean` has no norm before its mean.
  Tensor forward_features(const Tensor& images, Tape& tape) const {
    return run(images, Output::features, tape);
  }
  Tensor forward_features(const Tensor& images) const {
    Tape tape = Tape::inference();
    return forward_features(images, tape);
  }
  Tensor backward_features(const Tensor& dy, Tape& tape) { return backward(dy, tape); }

  /// Makes the model take another size, by resampling its position table.
  VIT_API void set_image_size(ImageSize size);

  /// Puts a plain head of zeros for these classes in place of any old one, and of a projection.
  /// The poolings `class_and_mean` and `distilled` become `class_token`.
  VIT_API void reset_head(std::vector<std::string> labels);

  /// A head that compares the embedding with a row of `classes` [labels, feature_dim] for each
  /// label: a logit is `scale` times their cosine, plus `bias`.
  VIT_API void set_cosine_head(std::vector<std::string> labels, const Tensor& classes, float scale,
                               float bias = 0);

  VIT_API void set_dropout(double dropout, double drop_path) override;
  VIT_API void set_patch_dropout(double share) override;
  double patch_dropout() const override { return stem_.patch_dropout; }

  /// Gives each projection in the blocks a LoRA adapter, and freezes all else but the classifier.
  /// `save` writes the merged weights, and `merge_lora(model)` merges them in memory.
  VIT_API void add_lora(const LoraOptions& options = {});

  /// Activation recomputation: the same gradients from a much smaller tape, for a second forward.
  void set_recomputation(bool recompute) { encoder_.recomputes = recompute; }

  /// Makes inference merge similar tokens, to save this share of `forward`'s FLOPs; 0 turns that
  /// off. It changes the outputs, and is not saved.
  VIT_API void set_token_merging(double share);
  double token_merging() const { return encoder_.merging.share; }
  /// How many tokens each block removes. Empty if merging is off.
  const std::vector<Index>& merge_schedule() const { return encoder_.merging.merges; }

  const ViTConfig& config() const override { return config_; }
  bool has_head() const override { return head_.classifier.has_value(); }
  VIT_API void expect_savable() const override;

  void set_labels(std::vector<std::string> labels) override {
    require(std::ssize(labels) == config_.num_classes, "VisionTransformer: ", labels.size(),
            " labels for ", config_.num_classes, " classes");
    info_.labels = std::move(labels);
  }

  const Stem& stem() const { return stem_; }
  const Encoder& encoder() const { return encoder_; }
  const Head& whole_head() const { return head_; }
  const LayerNorm& final_norm() const { return head_.norm; }

  // The parts, to freeze or wrap them one by one.
  PatchEmbedding& patch_embedding() { return stem_.patches; }
  TransformerBlock& block(Index index) {
    expect_alive();
    return encoder_.blocks[checked_index("VisionTransformer: block", index, config_.depth)];
  }
  const Linear& head() const {
    if (!head_.classifier) fail("VisionTransformer: this model has no head");
    return *head_.classifier;
  }
  Linear& head() { return const_cast<Linear&>(std::as_const(*this).head()); }

 protected:
  Tensor on_forward(const Tensor& images, Tape& tape) const override {
    return schedule(images, Output::logits, tape);
  }
  VIT_API Tensor on_backward(const Tensor& dy, Tape& tape) override;
  VIT_API void write(const Path& folder, DType dtype) const override;

  void list_members(const Members& members) override {
    for (Layer* part : std::array<Layer*, 3>{&stem_, &encoder_, &head_}) members.add("", *part);
  }

 private:
  struct Saved {
    bool skips_stem;
  };

  VIT_API static VisionTransformer read(const ModelFiles& files, const LoadOptions& options);
  VIT_API void describe(const ModelInfo& info);
  VIT_API Tensor pass(const Tensor& images, Output output, Tape& tape) const;
  VIT_API Tensor schedule(const Tensor& images, Output output, Tape& tape) const;
  VIT_API MergeSchedule merging_for(const char* who, double share, const ViTConfig& config) const;
  VIT_API void use_merging(MergeSchedule merging);
  VIT_API void replace_head(ViTConfig changed, std::vector<std::string> labels);

  Tensor run(const Tensor& images, Output output, Tape& tape) const {
    return run_forward(images, tape, [&](const Tensor& x) { return schedule(x, output, tape); });
  }

  ViTConfig config_;
  Stem stem_;
  Encoder encoder_;
  Head head_;
  Path rounded_from_;  // the folder whose weights were rounded as they were loaded, if any
  static constexpr int kOutputs = 3;
  std::unique_ptr<RecordedInference[]> graphs_ = std::make_unique<RecordedInference[]>(kOutputs);
};

#ifdef VIT_DEFINE_MODELS

VIT_API Tensor VisionTransformer::pass(const Tensor& images, Output output, Tape& tape) const {
  require(output != Output::features || patch_dropout() == 0 || tape.is_inference() ||
              !stem_.is_training(),
          "forward_features: patch dropout would leave out tokens; call set_patch_dropout(0)");
  // Backward has nothing to do in a frozen stem, unless the images need a gradient.
  const bool skips_stem = tape.records() && images.is_detached() && stem_.is_frozen();
  Tokens tokens;
  {
    const auto mode = tape.in_mode(skips_stem ? Tape::Mode::paused : Tape::Mode::saving);
    tokens = {stem_.forward(images, tape).detached(skips_stem)};
  }
  // If the head reads the class token alone, the last block computes no other.
  const bool needs_all = output == Output::features || tape.attention_maps() != nullptr;
  tokens = encoder_.forward(tokens, needs_all ? tokens.count() : config_.pooled_tokens(), tape);
  Tensor y = head_.forward(tokens, output, tape);
  tape.save(Saved{skips_stem});
  return y;
}

VIT_API Tensor VisionTransformer::on_backward(const Tensor& dy, Tape& tape) {
  const bool skips_stem = tape.restore<Saved>().skips_stem;
  require(!skips_stem || stem_.is_frozen(),
          "backward: the stem was unfrozen after this tape's forward; run forward again");
  Tensor dx = head_.backward(dy, tape);
  tape.report_finished(*this, head_);
  const auto blocks_report = tape.delegate_reports(*this, encoder_);
  dx = encoder_.backward(dx, tape);
  return skips_stem ? Tensor{} : stem_.backward(dx, tape);
}

/// `pass`, which in inference is cut into micro-batches or replayed as a graph where that pays.
VIT_API Tensor VisionTransformer::schedule(const Tensor& images, Output output, Tape& tape) const {
  if (tape.records()) check_training_images(images);
  if (!tape.is_inference() || tape.attention_maps() != nullptr || images.rank() != 4 ||
      !keeps_samples_apart())
    return pass(images, output, tape);
  const auto infer = [&](const Tensor& part) {
    Tape own = Tape::inference();
    return pass(part, output, own);
  };
  RecordedInference& graphs = graphs_[static_cast<int>(output)];
  if (device().is_host()) {
    constexpr Index kTokens = 400;  // of a micro-batch: enough to pay for reading the weights
    graphs.forget();                // the model may have left a GPU
    const Index micro_batch_size = std::max<Index>(kTokens / config_.num_tokens(), 1);
    Tensor y;
    run_request([&] { y = infer_in_micro_batches(images, micro_batch_size, infer); });
    return y;
  }
  constexpr Index kLaunchBound = 1 << 21;  // elements in a batch's tokens
  const bool small = images.dim(0) * config_.num_tokens() * config_.embed_dim <= kLaunchBound;
  bool has_wrapper = false;  // whose own state a graph would not follow
  visit([&](Layer& layer) {
    has_wrapper |= typeid(layer) == typeid(Linear) && static_cast<Linear&>(layer).is_wrapped();
  });
  return small && !has_wrapper ? graphs.run(images, placement(), infer) : infer(images);
}

VIT_API VisionTransformer::VisionTransformer(const ViTConfig& config)
    : config_(config.checked("VisionTransformer")), stem_(config), encoder_(config), head_(config) {
  if (detail::initialization == detail::Initialization::shapes_only) return;
  encoder_.set_attention(rope_of(config));
  info_.labels = numbered_labels(config.num_classes);
  assume_plain_pixels(config.in_channels);
}

VIT_API VisionTransformer::~VisionTransformer() = default;
VIT_API VisionTransformer::VisionTransformer(VisionTransformer&&) noexcept = default;
VIT_API VisionTransformer& VisionTransformer::operator=(VisionTransformer&&) noexcept = default;

VIT_API VisionTransformer VisionTransformer::uninitialized(const ViTConfig& config,
                                                           const ModelInfo& info) {
  const ScopedValue no_values(detail::initialization, detail::Initialization::memory_only);
  VisionTransformer model(config);
  model.describe(info);
  return model;
}

VIT_API void VisionTransformer::describe(const ModelInfo& info) {
  info_ = info;
  set_labels(info.labels);  // these two check what they get
  set_preprocessing(info.preprocessing);
}

VIT_API VisionTransformer VisionTransformer::outline(const ViTConfig& config) {
  const ScopedValue no_memory(detail::initialization, detail::Initialization::shapes_only);
  return VisionTransformer(config);
}

VIT_API void VisionTransformer::expect_savable() const {
  const std::string difference = Structure(*this).difference_from(Structure(outline(config_)));
  require(difference.empty(), "this model is not the one that its config describes: ", difference,
          ". Change a head with reset_head; save_weights saves any model's weights");
}

VIT_API VisionTransformer VisionTransformer::clone() const {
  expect_savable();
  VisionTransformer copy = outline(config_);
  copy.share_info(*this);
  copy.rounded_from_ = rounded_from_;
  copy.stem_.first_positions = stem_.first_positions;
  copy.encoder_.set_attention(rope_of(config_));
  copy.encoder_.recomputes = encoder_.recomputes;
  copy.encoder_.merging = encoder_.merging;
  copy.stem_.patch_dropout = stem_.patch_dropout;
  const std::vector<Linear*> originals = linear_layers(*this);
  const std::vector<Linear*> copies = linear_layers(copy);
  for (std::size_t i = 0; i < originals.size(); ++i) {
    const ScopedValue no_values(detail::initialization, detail::Initialization::shapes_only);
    if (const auto& lora = originals[i]->lora()) copies[i]->add_lora(lora->options);
  }
  if (device().is_host()) copy.set_precisions(precisions());
  const Parameters from = parameters();
  const Parameters to = copy.parameters();
  for (std::size_t i = 0; i < from.size(); ++i) {
    to[i].copy_from(from[i]);
    from[i].trainable() ? to[i].unfreeze() : to[i].freeze();
  }
  copy.to(device());
  copy.set_precisions(precisions());
  copy.train(is_training());
  return copy;
}

VIT_API void VisionTransformer::set_dropout(double dropout, double drop_path) {
  expect_alive();
  ViTConfig changed = config_;
  changed.dropout = dropout;
  changed.drop_path = drop_path;
  config_ = changed.checked("set_dropout");
  stem_.dropout.set_rate(dropout);
  encoder_.set_dropout(dropout, drop_path);
}

VIT_API void VisionTransformer::set_patch_dropout(double share) {
  expect_alive();
  expect_rate("set_patch_dropout", "the share", share);
  require(share == 0 || config_.rope == RopeKind::none,
          "set_patch_dropout: a model with RoPE cannot drop patches, since all images of a batch "
          "share one table of positions");
  stem_.patch_dropout = share;
}

VIT_API void VisionTransformer::add_lora(const LoraOptions& options) {
  expect_alive();
  const std::vector<Linear*> projections = linear_layers(encoder_);
  for (const Linear* projection : projections) projection->expect_room_for(options);
  freeze();
  for (Linear* projection : projections) projection->add_lora(options);
  if (head_.classifier) head_.classifier->unfreeze();
  if (head_.second_classifier) head_.second_classifier->unfreeze();
}

VIT_API void VisionTransformer::set_image_size(ImageSize size) {
  expect_alive();
  if (size.checked("set_image_size") == config_.input_size()) return;
  ViTConfig resized = config_;
  resized.set_input_size(size);
  MergeSchedule merging =
      merging_for("set_image_size", token_merging(), resized.checked("set_image_size"));
  const Rope rope = rope_of(resized);
  stem_.resize(config_, resized, info_.position_filter);
  encoder_.set_attention(rope);
  config_ = resized;
  use_merging(std::move(merging));
}

VIT_API void VisionTransformer::set_token_merging(double share) {
  expect_alive();
  use_merging(merging_for("set_token_merging", share, config_));
}

VIT_API MergeSchedule VisionTransformer::merging_for(const char* who, double share,
                                                     const ViTConfig& config) const {
  require(share == 0 || config.rope == RopeKind::none, who,
          ": a model with RoPE cannot merge tokens, since each needs its own position");
  const double stem = stem_.patches.flops(config.num_patches());
  return plan_merging(who, share, config.prefix_tokens(), config.num_patches(), config.depth,
                      [&](const std::vector<Index>& merges) {
                        return stem +
                               encoder_.flops(config.num_tokens(), config.pooled_tokens(), merges);
                      });
}

VIT_API void VisionTransformer::use_merging(MergeSchedule merging) {
  if (merging.merges != encoder_.merging.merges) {
    for (int output = 0; output < kOutputs; ++output) graphs_[output].forget();
  }
  encoder_.merging = std::move(merging);
}

VIT_API void VisionTransformer::reset_head(std::vector<std::string> labels) {
  ViTConfig changed = config_;
  changed.cosine_head = false;
  if (!labels.empty()) changed.projection_dim = 0;  // two linear maps in a row are one
  if (changed.pooling == Pooling::class_and_mean || changed.pooling == Pooling::distilled)
    changed.pooling = Pooling::class_token;
  replace_head(changed, std::move(labels));
}

VIT_API void VisionTransformer::set_cosine_head(std::vector<std::string> labels,
                                                const Tensor& classes, float scale, float bias) {
  const Shape expected{std::ssize(labels), config_.feature_dim()};
  require(!labels.empty() && classes.shape() == expected && classes.dtype() == DType::f32,
          "set_cosine_head: expected a row of fp32 for each label, ", expected, ", not ",
          classes.dtype(), ' ', classes.shape());
  const Backend& ops = Device::cpu().backend();
  const Tensor weight = ops.scale(ops.l2_normalize(classes.to(Device::cpu())), scale);
  ViTConfig changed = config_;
  changed.cosine_head = true;
  replace_head(changed, std::move(labels));
  head().weight().value().copy_from(weight);
  head().bias().value().copy_from(Tensor::full({expected[0]}, bias));
}

VIT_API void VisionTransformer::replace_head(ViTConfig changed, std::vector<std::string> labels) {
  expect_alive();
  changed.num_classes =
      static_cast<int>(std::min<std::size_t>(labels.size(), std::numeric_limits<int>::max()));
  use_merging(merging_for("reset_head", token_merging(), changed.checked("reset_head")));
  config_ = changed;
  info_.labels = std::move(labels);
  info_.problem_type = ProblemType::single_label;
  head_.reset(config_);
}

#endif

}  // namespace vit

#ifdef VIT_DEFINE_MODELS
#include "vit/models/model_folder.hpp"  // `read` and `write`
#endif
