#pragma once

#include <optional>

#include "vit/nn/checks.hpp"
#include "vit/nn/init.hpp"
#include "vit/nn/layer.hpp"

namespace vit {

/// Cuts images [B, C, H, W] into squares and maps each to a token: [B, patches, D], row by row.
/// As the first layer of a pass it returns no gradient, unless the tape asks for `image_gradient`.
/// On the CPU it stays in fp32: a model is more sensitive to its rounding than to all the rest.
class PatchEmbedding : public PerSampleLayer {
 public:
  PatchEmbedding(Index image_size, Index patch_size, Index in_channels, Index embed_dim,
                 bool bias = true)
      : patch_size_(expect_positive("PatchEmbedding", "patch_size", patch_size)),
        channels_(expect_positive("PatchEmbedding", "in_channels", in_channels)),
        weight_(truncated_normal({expect_positive("PatchEmbedding", "embed_dim", embed_dim),
                                  in_channels, patch_size, patch_size})) {
    if (bias) bias_.emplace(Tensor::zeros({embed_dim}));
    set_image_size(image_size, image_size);
  }

  void set_image_size(Index height, Index width) {
    for (const Index size : {height, width}) {
      require(expect_positive("PatchEmbedding", "image_size", size) % patch_size_ == 0,
              "PatchEmbedding: image_size ", size, " is not divisible by patch_size ", patch_size_);
    }
    height_ = height;
    width_ = width;
  }

 protected:
  Tensor on_forward(const Tensor& images, Tape& tape) const override {
    expect_floats("PatchEmbedding", images);
    require(images.shape() == batch_shape(images.dim(0)),
            "PatchEmbedding: expected images [batch, ", channels_, ", ", height_, ", ", width_,
            "], not ", images.shape());
    const Tensor patches = images.backend().patchify(images, patch_size_);
    tape.save(patches, !tape.is_raw_input(images));
    return images.backend().linear(patches, weight_,
                                   bias_ ? bias_->value_for(images.dtype()) : Tensor{});
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const Backend& ops = dy.backend();
    const bool wanted = tape.restore<bool>();
    const Tensor d_patches =
        ops.linear_backward(dy, tape.restore(), weight_,
                            {weight_.grad(), bias_ ? bias_->grad() : Tensor{}}, {.wanted = wanted});
    return wanted ? ops.unpatchify(d_patches, batch_shape(dy.dim(0)), patch_size_) : Tensor{};
  }

  void list_members(const Members& members) override {
    members.add("proj.weight", weight_);
    if (bias_) members.add("proj.bias", *bias_);
  }

  void prepare_weights(DType precision) override {
    if (device().is_host()) return;
    weight_.prepare(precision);
    if (bias_) bias_->prepare(precision);
  }

 private:
  Shape batch_shape(Index batch) const { return {batch, channels_, height_, width_}; }

  Index height_ = 0;
  Index width_ = 0;
  Index patch_size_;
  Index channels_;
  Parameter weight_;  // [D, C, P, P], a convolution's shape; read as [D, C · P · P]
  std::optional<Parameter> bias_;
};

}  // namespace vit
