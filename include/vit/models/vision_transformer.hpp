#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "vit/core/api.hpp"
#include "vit/core/file.hpp"
#include "vit/models/model_files.hpp"
#include "vit/models/model_info.hpp"
#include "vit/nn/passes.hpp"
#include "vit/nn/patch_embedding.hpp"
#include "vit/nn/pooling.hpp"
#include "vit/nn/recorded_inference.hpp"
#include "vit/nn/token_embedding.hpp"
#include "vit/nn/transformer_block.hpp"

namespace vit {

/// The Vision Transformer of Dosovitskiy et al.: images [B, C, H, W] to logits [B, classes], or
/// with no head to embeddings. It is final because `save` tells timm that the weights are those of
/// exactly this architecture.
class VisionTransformer final : public PerSampleLayer {
 public:
  VIT_API explicit VisionTransformer(const ViTConfig& config = {});

  /// Opens a folder that `save` wrote, or one of timm's or of transformers' (ViT and DINOv2).
  static VisionTransformer load(const Path& folder) { return read(ModelFiles(folder)); }

  /// The same from the bytes of those files, which are not needed afterwards.
  static VisionTransformer from_memory(const FilesInMemory& files) {
    return read(ModelFiles(files));
  }

  /// Writes `config.json` and `model.safetensors`, in timm's layout.
  VIT_API void save(const Path& folder, DType dtype = DType::f32) const;

  /// A picture as a batch of one, [1, C, H, W], by this model's own settings.
  VIT_API Tensor preprocess(const ImageView& picture) const;
  VIT_API Tensor preprocess(const Path& file) const;

  /// What the head sees, [B, feature_dim].
  Tensor embed(const Tensor& images) const {
    return infer(images, [&](const Tensor& x, Tape& tape) { return embedding_of(x, tape); });
  }

  /// All tokens, [B, N, D], after the last norm. With `Pooling::mean` there is none before the
  /// mean.
  Tensor forward_features(const Tensor& images) const {
    return infer(images, [&](const Tensor& all, Tape& whole_tape) {
      return run_body(all, whole_tape, *recorded_features_, [&](const Tensor& x, Tape& tape) {
        const PendingSum tokens = encode(x, config_.num_tokens(), tape);
        return config_.pooling == Pooling::mean ? added_up(tokens)
                                                : norm_.add_and_normalize(tokens, tape).y;
      });
    });
  }

  /// Each block's attention weights, [B, heads, N, N]: row i says where token i looks.
  std::vector<Tensor> get_attention_maps(const Tensor& images) const {
    std::vector<Tensor> maps;
    Tape tape = Tape::inference(&maps);
    forward(images, tape);
    return maps;
  }

  /// Makes the model take another size, by resampling its position table.
  VIT_API void set_image_size(ImageSize size);

  /// Puts a head of zeros for these classes in place of any old one. It pools as timm can.
  VIT_API void reset_head(std::vector<std::string> labels);

  /// Changes the config's two rates, as for fine-tuning.
  VIT_API void set_dropout(double dropout, double drop_path);

  const ViTConfig& config() const { return config_; }
  const std::vector<std::string>& labels() const { return info_.labels; }
  const Preprocessing& preprocessing() const { return info_.preprocessing; }
  ParameterCount get_parameters_count() const { return count_parameters(parameters()); }

  void set_labels(std::vector<std::string> labels) {
    require(std::ssize(labels) == config_.num_classes, "VisionTransformer: ", labels.size(),
            " labels for ", config_.num_classes, " classes");
    info_.labels = std::move(labels);
  }

  void set_preprocessing(const Preprocessing& preprocessing) {
    info_.preprocessing = preprocessing.checked("VisionTransformer", config_.in_channels);
  }

  // The parts, to freeze them one by one.
  PatchEmbedding& patch_embedding() { return patches_; }
  TransformerBlock& block(Index index) {
    return blocks_[checked_index("VisionTransformer: block", index, config_.depth)];
  }
  Linear& head() {
    if (!head_) fail("VisionTransformer: this model has no head");
    return *head_;
  }

 protected:
  Tensor on_forward(const Tensor& images, Tape& tape) const override {
    const Tensor embedding = embedding_of(images, tape);
    return head_ ? head_->forward(embedding, tape) : embedding;
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    Tensor dx = pool_backward(head_ ? head_->backward(dy, tape) : dy, tape);
    if (head_) tape.report_finished(*this, *head_);
    tape.report_finished(*this, norm_);
    return encode_backward(std::move(dx), tape);
  }

  void list_members(const Members& members) override {
    members.add("", tokens_);
    members.add("patch_embed", patches_);
    members.add("", dropout_);
    if (first_norm_) members.add("norm_pre", *first_norm_);
    for (std::size_t i = 0; i < blocks_.size(); ++i)
      members.add("blocks." + std::to_string(i), blocks_[i]);
    members.add(config_.pooling == Pooling::mean ? "fc_norm" : "norm", norm_);
    members.add("", *pooling_);
    if (head_) members.add("head", *head_);
  }

  void prepare_weights(DType precision) override {
    Layer::prepare_weights(precision);
    // It costs nothing, and decides close calls.
    if (head_ && device().is_host()) head_->weight().prepare(DType::f32);
  }

 private:
  VIT_API static VisionTransformer read(const ModelFiles& files);

  /// `body(images, tape)`, in the way that is fastest for inference on the device.
  Tensor run_body(const Tensor& images, Tape& tape, RecordedInference& recorded,
                  FunctionRef<Tensor(const Tensor&, Tape&)> body) const {
    constexpr Index kTokensAPass = 400;      // enough to pay for reading the weights
    constexpr Index kLaunchBound = 1 << 21;  // elements in a batch's tokens
    if (!tape.is_inference() || tape.attention_maps() != nullptr || images.rank() != 4)
      return body(images, tape);
    const auto infer_part = [&](const Tensor& part) {
      Tape own = Tape::inference();
      return body(part, own);
    };
    if (!device().is_host()) {
      const bool small = images.dim(0) * config_.num_tokens() * config_.embed_dim <= kLaunchBound;
      return small ? recorded.run(images, placement(), infer_part) : infer_part(images);
    }
    recorded.forget();  // the model may have left a GPU
    return infer_in_passes(images, std::max<Index>(kTokensAPass / config_.num_tokens(), 1),
                           infer_part);
  }

  Tensor embedding_of(const Tensor& images, Tape& whole_tape) const {
    return run_body(images, whole_tape, *recorded_embedding_, [&](const Tensor& x, Tape& tape) {
      // If the head sees the class token alone, the last block computes no other.
      const bool class_token_only =
          config_.pooling == Pooling::class_token && tape.attention_maps() == nullptr;
      return pool(encode(x, class_token_only ? 1 : config_.num_tokens(), tape), tape);
    });
  }

  /// From images to the last block's first `outputs` tokens.
  PendingSum encode(const Tensor& images, Index outputs, Tape& tape) const {
    const Index frozen = tape.is_raw_input(images) ? frozen_stages() : 0;
    PendingSum x;  // [B, N, D]
    {
      const auto unsaved = tape.paused(frozen > 0);
      x = {dropout_.forward(tokens_.forward(patches_.forward(images, tape), tape), tape)};
      if (first_norm_) x = {first_norm_->forward(x.x, tape)};
    }
    for (Index i = 0; i < config_.depth; ++i) {
      const auto unsaved = tape.paused(frozen > 1 + i);
      x = blocks_[i].advance(x, i + 1 == config_.depth ? outputs : config_.num_tokens(), tape);
    }
    tape.save(frozen);
    return x;
  }

  Tensor encode_backward(Tensor dx, Tape& tape) {
    const auto frozen = tape.restore<Index>();
    for (Index i = config_.depth - 1; i >= 0 && frozen <= 1 + i; --i) {
      dx = blocks_[i].advance_backward(dx, tape);
      tape.report_finished(*this, blocks_[i]);
    }
    if (frozen > 0) return {};
    if (first_norm_) dx = first_norm_->backward(dx, tape);
    return patches_.backward(tokens_.backward(dropout_.backward(dx, tape), tape), tape);
  }

  Tensor pool(const PendingSum& tokens, Tape& tape) const {
    if (config_.pooling == Pooling::mean)
      return norm_.forward(pooling_->forward(added_up(tokens), tape), tape);
    return pooling_->forward(norm_.add_and_normalize(tokens, tape).y, tape);
  }

  Tensor pool_backward(const Tensor& dy, Tape& tape) {
    if (config_.pooling == Pooling::mean) return pooling_->backward(norm_.backward(dy, tape), tape);
    return norm_.add_and_normalize_backward(pooling_->backward(dy, tape), {}, tape);
  }

  /// How many of the first stages (the embedding, then each block) are frozen. Backward ends there.
  Index frozen_stages() const {
    if (!tokens_.is_frozen() || !patches_.is_frozen() || (first_norm_ && !first_norm_->is_frozen()))
      return 0;
    const auto is_frozen = [](const Layer& block) { return block.is_frozen(); };
    return 1 + (std::find_if_not(blocks_.begin(), blocks_.end(), is_frozen) - blocks_.begin());
  }

  ViTConfig config_;
  PatchEmbedding patches_;
  TokenEmbedding tokens_;
  Dropout dropout_;
  std::optional<LayerNorm> first_norm_;
  std::vector<TransformerBlock> blocks_;
  LayerNorm norm_;
  std::unique_ptr<Layer> pooling_;
  std::optional<Linear> head_;
  ModelInfo info_;
  PositionTable first_positions_;  // before any resampling, so that sizes do not blur in turn
  std::unique_ptr<RecordedInference> recorded_embedding_ = std::make_unique<RecordedInference>();
  std::unique_ptr<RecordedInference> recorded_features_ = std::make_unique<RecordedInference>();
};

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/models/model_folder.impl.hpp"
#include "vit/models/vision_transformer.impl.hpp"
#endif
