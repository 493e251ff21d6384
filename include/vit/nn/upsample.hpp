#pragma once

#include <string>

#include "vit/nn/checks.hpp"
#include "vit/nn/layer.hpp"

namespace vit {

/// Tokens [B, N, C] to maps [B, C, H, W] in fp32, such as logits for each patch to logits for each
/// pixel. The last tokens are the grid's patches, row by row; any before them are left out. It
/// is PyTorch's `interpolate(mode="bilinear", align_corners=False)`.
class UpsampleTokens final : public PerSampleLayer {
 public:
  struct Size {
    Index height;
    Index width;

    /// From any other size, such as an `ImageSize`.
    template <class Other>
    Size(const Other& size) : Size(size.height, size.width) {}
    Size(Index rows, Index columns)
        : height(expect_positive("UpsampleTokens", "a height", rows)),
          width(expect_positive("UpsampleTokens", "a width", columns)) {}
  };

  UpsampleTokens(Size grid, Size output)
      : to_{.down = {grid.height, output.height}, .across = {grid.width, output.width}} {}

  std::string settings() const override {
    return text("from ", to_.down.inputs, 'x', to_.across.inputs, " to ", to_.down.outputs, 'x',
                to_.across.outputs);
  }

 protected:
  Tensor on_forward(const Tensor& x, Tape& tape) const override {
    expect_floats("UpsampleTokens", x);
    require(x.rank() == 3 && x.dim(1) >= to_.tokens(), "UpsampleTokens: expected [batch, at least ",
            to_.tokens(), " tokens, channels], not ", x.shape());
    Upsampling to = to_;
    to.prefix = x.dim(1) - to_.tokens();
    tape.save(to);
    const Backend& ops = x.backend();
    return ops.upsample_tokens(ops.convert(x, DType::f32), to);
  }

  Tensor on_backward(const Tensor& dy, Tape& tape) override {
    return dy.backend().upsample_tokens_backward(dy, tape.restore<Upsampling>());
  }

 private:
  Upsampling to_;
};

}  // namespace vit
