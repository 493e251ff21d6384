#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "vit/core/api.hpp"
#include "vit/core/file.hpp"
#include "vit/models/model_files.hpp"
#include "vit/models/model_info.hpp"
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
  VIT_API Tensor embed(const Tensor& images) const;

  /// All tokens, [B, N, D], after the last norm. `Pooling::mean` has no norm before its mean.
  VIT_API Tensor forward_features(const Tensor& images) const;

  /// Each block's attention weights, [B, heads, N, N]: row i says where token i looks.
  std::vector<Tensor> get_attention_maps(const Tensor& images) const {
    std::vector<Tensor> maps;
    Tape tape = Tape::inference(&maps);
    forward(images, tape);
    return maps;
  }

  /// Makes the model take another size, by resampling its position table.
  VIT_API void set_image_size(ImageSize size);

  /// Puts a head of zeros for these classes in place of any old one. `Pooling::class_and_mean`,
  /// which timm lacks, becomes `class_token`.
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
  const Linear& head() const {
    if (!head_) fail("VisionTransformer: this model has no head");
    return *head_;
  }
  Linear& head() { return const_cast<Linear&>(std::as_const(*this).head()); }

 protected:
  VIT_API Tensor on_forward(const Tensor& images, Tape& tape) const override;
  VIT_API Tensor on_backward(const Tensor& dy, Tape& tape) override;
  VIT_API void list_members(const Members& members) override;
  VIT_API void prepare_weights(DType precision) override;

 private:
  VIT_API static VisionTransformer read(const ModelFiles& files);

  // The steps of the passes, in vision_transformer_passes.impl.hpp.
  VIT_API Tensor embedding_of(const Tensor& images, Tape& whole_tape) const;
  VIT_API PendingSum encode(const Tensor& images, Index outputs, Tape& tape) const;
  VIT_API Tensor encode_backward(Tensor dx, Tape& tape);
  VIT_API Tensor pool(const PendingSum& tokens, Tape& tape) const;
  VIT_API Tensor pool_backward(const Tensor& dy, Tape& tape);
  VIT_API Index frozen_stages() const;
  VIT_API Tensor run_body(const Tensor& images, Tape& tape, RecordedInference& recorded,
                          FunctionRef<Tensor(const Tensor&, Tape&)> body) const;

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
#include "vit/models/vision_transformer_passes.impl.hpp"
#endif
