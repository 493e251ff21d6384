#pragma once

#include "vit/nn/linear.hpp"

namespace vit {

/// `x` [B, N, D] with only the tokens in `kept`, or all of it if that is undefined.
inline Tensor gathered(const Tensor& x, const TokenSubset& kept) {
  return kept.defined() ? x.backend().gather_tokens(x, kept) : x;
}

/// The way back, with zeros for the dropped tokens.
inline Tensor scattered(const Tensor& x, const TokenSubset& kept) {
  return kept.defined() ? x.backend().scatter_tokens(x, kept) : x;
}

/// Cuts images [B, C, H, W] into squares and maps each to a token: [B, patches, D], row by row.
/// As the first layer of a pass it returns no gradient, unless the tape asks for `image_gradient`.
class PatchEmbedding : public PerSampleLayer {
 public:
  PatchEmbedding(Index image_size, Index patch_size, Index in_channels, Index embed_dim,
                 bool bias = true)
      : patch_size_(expect_positive("PatchEmbedding", "patch_size", patch_size)),
        channels_(expect_positive("PatchEmbedding", "in_channels", in_channels)),
        proj_({expect_positive("PatchEmbedding", "embed_dim", embed_dim), in_channels, patch_size,
               patch_size},  // a convolution's shape
              bias) {
    set_image_size(image_size, image_size);
  }

  /// With `drops_edges` the patches need not fill the image, and the rest of it is ignored.
  void set_image_size(Index height, Index width, bool drops_edges = false) {
    for (const Index size : {height, width}) {
      expect_positive("PatchEmbedding", "image_size", size);
      require(size % patch_size_ == 0 || (drops_edges && size > patch_size_),
              "PatchEmbedding: image_size ", size, " is not divisible by patch_size ", patch_size_);
    }
    height_ = height;
    width_ = width;
  }

  Index num_patches() const { return (height_ / patch_size_) * (width_ / patch_size_); }

  using Layer::forward;

  /// Projects only the patches in `kept`, if that is defined. The others' tokens are zeros.
  Tensor forward(const Tensor& images, const TokenSubset& kept, Tape& tape) const {
    return run_forward(images, tape, [&](const Tensor& x) { return embed(x, kept, tape); });
  }

  std::string settings() const override { return text("images of ", width_, " by ", height_); }

 protected:
  Tensor on_forward(const Tensor& images, Tape& tape) const override {
    return embed(images, {}, tape);
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    const auto [images, kept] = tape.restore<Saved>();
    const Tensor d_patches = proj_.backward(gathered(dy, kept), tape);
    if (!d_patches.defined()) return {};
    return dy.backend().unpatchify(scattered(d_patches, kept), images, patch_size_);
  }

  void list_members(const Members& members) override { members.add("proj", proj_); }

  /// On the CPU it stays in fp32: a model is more sensitive to its rounding than to all the rest.
  void on_precision() override {
    if (device().is_host()) proj_.weight().set_precision(DType::f32);
  }

 private:
  struct Saved {
    Shape images;
    TokenSubset kept;
  };

  Tensor embed(const Tensor& images, const TokenSubset& kept, Tape& tape) const {
    expect_floats("PatchEmbedding", images);
    require(images.shape() == Shape{images.dim(0), channels_, height_, width_},
            "PatchEmbedding: expected images [batch, ", channels_, ", ", height_, ", ", width_,
            "], not ", images.shape());
    const Tensor patches =  // [B, patches, C P P]
        gathered(images.backend().patchify(images, patch_size_), kept);
    const Tensor y =
        proj_.forward(patches, LinearOptions{.input_gradient = !images.is_detached()}, tape);
    tape.save(Saved{images.shape(), kept});
    return scattered(y, kept);
  }

  Index height_ = 0;
  Index width_ = 0;
  Index patch_size_;
  Index channels_;
  Linear proj_;
};

}  // namespace vit
