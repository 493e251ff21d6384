/// The arguments and results of `Backend`'s ops. An undefined tensor means "not wanted".
#pragma once

#include "vit/core/dropout_mask.hpp"
#include "vit/core/tensor.hpp"

namespace vit {

/// A matrix of fp32 weights [out, ...], and the precision of the products with it. It borrows
/// them for one call.
struct Weight {
  Tensor values;
  DType precision;
  /// What `prepare_weight` made of the values. Without it each product narrows them anew.
  const Tensor* prepared;
  Index all_rows;  ///< of `prepared`
  Range rows;      ///< which of those these are

  Weight(const Tensor& all, DType products = DType::f32, const Tensor* copy = nullptr)
      : values(all.borrowed()),
        precision(products),
        prepared(copy),
        all_rows(values.dim(0)),
        rows{0, all_rows} {}

  Weight slice(Index begin, Index end) const {
    Weight part = *this;
    part.values = values.slice(begin, end);
    part.rows = {rows.begin + begin, rows.begin + end};
    return part;
  }
};

/// An activation's output, and the derivative of each of its elements: backward is one product.
struct Activated {
  Tensor y{};
  Tensor slope{};
};

/// Where a backward op adds the gradients of a weight and a bias.
struct AffineGradients {
  Tensor weight{};
  Tensor bias{};
};

/// What `linear_backward` does about the gradient of its input.
struct InputGradient {
  bool wanted = true;
  Tensor slope{};  ///< of the activation that made the input; the gradient is multiplied by it
  Tensor bias{};   ///< with `slope`: where to add the gradient of the bias before that activation
};

/// What `patchify` makes of images [B, C, H, W].
inline Shape patches_shape(const Shape& images, Index patch) {
  return {images[0], images[2] / patch * (images[3] / patch), images[1] * patch * patch};
}

/// The mean of a sample's tokens from `first` on. The class token may be kept, in front of it.
struct TokenMean {
  Index first = 1;
  bool after_class_token = false;

  Shape output(const Shape& x) const { return {x[0], (after_class_token ? 2 : 1) * x[2]}; }
};

/// x + dropout(branch), not yet added, so that the next LayerNorm can add it in the same pass.
struct PendingSum {
  Tensor x{};
  Tensor branch{};
  DropoutMask mask{};
};

struct Normalized {
  Tensor sum{};         ///< the input, added up
  Tensor y{};           ///< its LayerNorm
  Tensor statistics{};  ///< [rows, 2]: the mean and 1 / standard deviation
};

/// Attention's inputs, or their gradients, left in the projections that made them.
/// For a packed [B, N, 3D] projection, both members are that one tensor.
struct Projections {
  Tensor queries{};      ///< [B, Q, D or 3D]: the first D columns count
  Tensor keys_values{};  ///< [B, N, 2D or 3D]: the last 2D columns count

  bool packed() const { return queries.raw() == keys_values.raw(); }
  Index width() const { return packed() ? queries.dim(2) / 3 : queries.dim(2); }

  Projections empty_like() const {
    const Tensor first = queries.empty_like();
    return {first, packed() ? first : keys_values.empty_like()};
  }
};

struct Attended {
  Tensor y{};            ///< [B, Q, D]
  Tensor log_sum_exp{};  ///< [B, heads, Q]: of each query's scores, in base 2
};

struct CrossEntropy {
  Tensor losses{};   ///< [B]: each sample's share of the loss
  Tensor grad{};     ///< [B, classes]: of their sum
  Tensor correct{};  ///< [B]: 1 where the top logit is the target's top class, else 0
};

/// Slices of the optimizer's flat buffers.
struct AdamTensors {
  Tensor values{};
  Tensor gradients{};
  Tensor mean{};      ///< the running mean of the gradients
  Tensor variance{};  ///< and of their squares
  Tensor narrow{};    ///< on a GPU in bf16: gets the new values too, for the products
};

/// One update, with the learning rate and both bias corrections folded in.
struct AdamUpdate {
  float beta1 = 0;
  float beta2 = 0;
  float one_minus_beta1 = 1;  ///< rounded from doubles: 1 - 0.999f is off by 1e-5 of itself
  float one_minus_beta2 = 1;
  float eps = 0;
  float step_size = 0;       ///< lr / (1 - beta1^t)
  float variance_scale = 1;  ///< 1 / (1 - beta2^t)
  float l2 = 0;              ///< Adam's weight decay: this share of a value joins its gradient
  float shrink = 1;          ///< AdamW's: a value is multiplied by this
};

/// Scales gradients down to a global norm of at most `max_norm`.
struct Clip {
  Tensor norm{};  ///< their norm now, on their device
  float max_norm = 0;

  /// PyTorch's formula.
  static constexpr float factor(float norm, float max_norm) {
    return norm + 1e-6F > max_norm ? max_norm / (norm + 1e-6F) : 1.0F;
  }
};

}  // namespace vit
