/// The arguments and results of `Backend`'s ops. An undefined tensor means "not wanted".
#pragma once

#include <cmath>
#include <optional>

#include "vit/core/dropout_mask.hpp"
#include "vit/core/named_enum.hpp"
#include "vit/core/tensor.hpp"

namespace vit {

/// A matrix of fp32 weights [out, ...], and the precision of the GEMMs with it. It borrows
/// them for one call.
struct Weight {
  Tensor values;
  DType precision;
  /// What `prepare_weight` made of the values. Without it each GEMM converts them anew.
  std::shared_ptr<const Tensor> prepared;
  Index all_rows;  ///< of `prepared`
  Range rows;      ///< which of those these are

  Weight(const Tensor& all, DType gemms = DType::f32, std::shared_ptr<const Tensor> copy = {})
      : values(all.borrowed()),
        precision(gemms),
        prepared(std::move(copy)),
        all_rows(values.dim(0)),
        rows{0, all_rows} {}

  Weight slice(Index begin, Index end) const {
    Weight part = *this;
    part.values = values.slice(begin, end);
    part.rows = {rows.begin + begin, rows.begin + end};
    return part;
  }
};

/// A weight [out, K] in int8, as files hold it: each row is padded, rotated and rounded.
struct QuantizedWeight {
  Tensor values{};  ///< int8 [out, padded_k(K)], from -127 to 127
  Tensor scales{};  ///< [out]

  static constexpr Index padded_k(Index k_size) { return round_up(k_size, 32); }
};

enum class Activation : std::uint8_t {
  gelu,        ///< x · Φ(x), the erf form
  gelu_tanh,   ///< SigLIP's: x · σ(2 √(2/π) (x + 0.044715 x³))
  quick_gelu,  ///< CLIP's: x · σ(1.702 x)
  silu,        ///< x · σ(x), the gate of SwiGLU
};
constexpr std::array<std::string_view, 4> names_of(Activation /*type*/) {
  return {"gelu", "gelu_tanh", "quick_gelu", "silu"};
}

/// Every activation but `gelu` is x · σ(linear · x + cubic · x³).
struct SigmoidUnit {
  float linear = 1;
  float cubic = 0;

  /// Further from 0, σ is within 5e-18 of 0 or 1. Clamping x there keeps x³ finite.
  static constexpr float kSaturated = 40;

  static constexpr SigmoidUnit of(Activation activation) {
    if (activation == Activation::gelu_tanh) return {1.59576912F, 0.0713548163F};
    return {activation == Activation::quick_gelu ? 1.702F : 1.0F, 0};
  }
};

/// The least that `l2_normalize` divides by.
inline constexpr float kLeastNorm = 1e-12F;

/// What follows a GEMM while its output is still in cache: an activation, then dropout.
struct Epilogue {
  Activation activation = Activation::gelu;
  DropoutMask dropout{};
  /// In low precision the activation may then take a cheaper formula, which training must not:
  /// a block that is recomputed has to repeat its forward exactly.
  bool inference = false;
};

/// An activation's output, and the derivative of each of its elements: backward only multiplies.
struct Activated {
  Tensor y{};
  Tensor derivative{};
};

/// Where `layer_norm_backward` adds the gradients of its weight and bias.
struct AffineGradients {
  Tensor weight{};
  Tensor bias{};
};

struct InputGradient {
  bool wanted = true;
  Tensor derivative{};  ///< of the activation that made the input; dx is multiplied by it
  Tensor bias{};        ///< with `derivative`: gets the gradient of the bias before the activation
};

/// Where `linear_backward` adds the parameters' gradients, and what it does about dx.
struct LinearGradients {
  Tensor weight{};
  Tensor bias{};
  InputGradient input{};
};

/// The update scale · B · A to a weight [out, in].
struct LowRank {
  Tensor a{};  ///< [rank, in]
  Tensor b{};  ///< [out, rank]
  float scale = 1;
};

/// Where `lora_backward` adds the gradients of A and B.
struct LowRankGradients {
  Tensor a{};
  Tensor b{};

  void mark_written() const {
    a.mark_written();
    b.mark_written();
  }
};

/// Of each sample's tokens: the prefix, and then the patches whose place is below `patches`.
struct TokenSubset {
  Tensor places{};  ///< int32 [B, all patches]: a permutation for each sample
  Index patches = 0;
  Index prefix = 0;

  bool defined() const { return places.defined(); }
  Index tokens() const { return prefix + patches; }
  Index all_tokens() const { return prefix + places.dim(1); }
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

/// What flows from block to block: [B, N, D], where N may change. The last residual add is left
/// pending, so that the next LayerNorm does it in the same pass. Its gradient is that of `sum()`.
struct Tokens {
  Tensor x{};          ///< the residual stream
  Tensor branch{};     ///< still to be added, if defined
  DropoutMask mask{};  ///< of the branch

  Index count() const { return x.dim(1); }
  inline Tensor sum() const;  ///< x + dropout(branch); defined in backend.hpp
};

struct Normalized {
  Tensor sum{};         ///< the input, added up
  Tensor y{};           ///< its LayerNorm
  Tensor statistics{};  ///< [rows, 2]: the mean and 1 / standard deviation
};

/// The columns of a tensor [B, rows, stride] from `first` on.
struct ColumnView {
  Tensor tensor{};
  Index first = 0;
};

/// Attention's inputs, or their gradients: D columns each, head after head. They may share tensors.
struct QkvViews {
  ColumnView q{};   ///< [B, Q, D]
  ColumnView k{};   ///< [B, N, D]
  ColumnView v{};   ///< [B, N, D]
  Index width = 0;  ///< D

  /// The thirds of one projection [B, N, 3D].
  static QkvViews split(const Tensor& qkv) {
    const Index d = qkv.dim(2) / 3;
    return {{qkv, 0}, {qkv, d}, {qkv, 2 * d}, d};
  }

  Index batch() const { return q.tensor.dim(0); }
  Index queries() const { return q.tensor.dim(1); }
  Index keys() const { return k.tensor.dim(1); }
  void mark_written() const {
    for (const ColumnView* view : {&q, &k, &v}) view->tensor.mark_written();
  }
};

struct AttentionOptions {
  Index heads = 1;
  std::optional<float> scale{};  ///< of the scores, above 0; by default 1 / √head size
  DropoutMask dropout{};  ///< numbers a weight (head · N + key) · N + query, so it needs Q ≤ N
  Tensor key_bias{};      ///< fp32 [B, N], finite: added to each key's scaled scores. Forward only.
  bool causal = false;    ///< query i sees keys 0 to i. Forward only, with Q = N and no dropout.

  float scale_for(Index head_size) const {
    return scale.value_or(1 / std::sqrt(static_cast<float>(head_size)));
  }
};

/// Rotary position embedding: in every head, a token's pair j turns by that token's angle j.
struct Rope {
  Tensor table{};            ///< fp32 [N - prefix, head size]: a token's cosines, then its sines
  Index prefix = 0;          ///< the first tokens, which do not turn
  bool interleaved = false;  ///< pair j is (2j, 2j + 1), not (j, j + head size / 2)
  bool inverse = false;      ///< turns back, which is the op's backward
};

struct Attended {
  Tensor y{};            ///< [B, Q, D]
  Tensor log_sum_exp{};  ///< [B, heads, Q]: of each query's scores, in base 2
};

/// Token merging's bipartite matching. The patches, which follow the prefix, are targets and
/// sources in turn. Each source finds the target whose mean key over the heads has the largest
/// cosine to its own, and the `merges` sources with the largest cosines join their targets. Ties go
/// to the first. The result has the prefix, then the other sources, then the targets, each in
/// order.
struct TokenMatching {
  Index heads = 1;
  Index head_size = 0;
  Index prefix = 1;
  Index merges = 1;  ///< from 1 to half of the patches

  static constexpr float kNoSimilarity = -2;  ///< in place of a cosine that is NaN
};

/// Which of the N₀ original tokens each of N merged ones stands for. Undefined before any merge.
struct TokenGroups {
  Tensor sizes{};      ///< fp32 [B, N]: how many
  Tensor log_sizes{};  ///< their natural logarithms
  Tensor places{};     ///< int32 [B, N₀]: the merged token that each original one is in

  bool defined() const { return sizes.defined(); }
};

struct Merged {
  Tensor x{};
  TokenGroups groups{};
};

/// What logits are scored against. For [B, classes]: int32 labels [B], or probabilities
/// [B, classes]. For dense logits [B, classes, ...]: labels [B, ...], in int32 or fp32.
struct ClassTargets {
  Tensor values;
  std::optional<std::int32_t> ignore_index;  ///< a label that has no loss and no gradient

  ClassTargets(Tensor targets, std::optional<std::int32_t> ignored = {})
      : values(std::move(targets)), ignore_index(ignored) {}

  /// For kernels. NaN equals no label.
  float ignored_label() const { return ignore_index ? static_cast<float>(*ignore_index) : NAN; }
};

struct CrossEntropy {
  Tensor losses{};   ///< [B], or the dense labels' shape: each one's share of the loss
  Tensor grad{};     ///< of their sum, by the logits
  Tensor correct{};  ///< like `losses`: 1 where the top logit is the target's top class, else 0
};

/// Slices of the optimizer's flat buffers.
struct AdamTensors {
  Tensor values{};
  Tensor gradients{};
  Tensor mean{};         ///< the running mean of the gradients
  Tensor variance{};     ///< and of their squares
  Tensor bf16_values{};  ///< on a GPU in bf16: gets the new values too, for the GEMMs

  void mark_written() const { values.mark_written(); }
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
