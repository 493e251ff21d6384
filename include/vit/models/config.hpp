#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "vit/core/named_enum.hpp"
#include "vit/image/image.hpp"
#include "vit/nn/transformer_block.hpp"

namespace vit {

/// What the head sees of the last block's tokens.
enum class Pooling : std::uint8_t {
  class_token,     ///< normalised
  mean,            ///< the mean of the patches, and then the norm
  mean_of_norms,   ///< the norm, and then the mean of the patches
  class_and_mean,  ///< DINOv2's classifier: the first and the third, side by side
  attention,       ///< SigLIP's: the norm, and then a learned query attends over all tokens
  distilled,       ///< DeiT's: the class token and the one register, with a classifier each
};
constexpr std::array<std::string_view, 6> names_of(Pooling /*type*/) {
  return {"class_token", "mean", "mean_of_norms", "class_and_mean", "attention", "distilled"};
}

/// The 2-D rotary position embedding of the patches.
enum class RopeKind : std::uint8_t {
  none,
  dinov3,  ///< of their centres, from -1 to 1; a pair is half a head apart
  eva,     ///< of their row and column numbers; a pair is adjacent
};
constexpr std::array<std::string_view, 3> names_of(RopeKind /*type*/) {
  return {"none", "dinov3", "eva"};
}

/// A Vision Transformer's shape. The defaults are ViT-Base/16.
struct ViTConfig {
  int image_size = 224;  ///< the height, and the width unless `image_width` gives it
  int patch_size = 16;
  int num_classes = 1000;  ///< 0 for no head
  int embed_dim = 768;
  int depth = 12;
  int num_heads = 12;
  double mlp_ratio = 4;
  double dropout = 0.1;
  int in_channels = 3;
  int mlp_dim = 0;       ///< the MLP's width; 0 takes it from `mlp_ratio`
  double drop_path = 0;  ///< stochastic depth in the last block, rising from 0 in the first
  double layer_norm_eps = LayerNorm::kDefaultEps;
  int image_width = 0;
  double layer_scale = 0;  ///< the first value of LayerScale; 0 for none
  int registers = 0;       ///< further learned tokens, after the class token
  Pooling pooling = Pooling::class_token;
  bool pre_norm = false;  ///< CLIP's form: a norm before the blocks, in place of the patches' bias
  Activation activation = Activation::gelu;
  bool gated_mlp = false;       ///< the activation gates a second projection; with SiLU, SwiGLU
  bool mlp_norm = false;        ///< a LayerNorm after that gate
  bool attention_norm = false;  ///< a LayerNorm before attention's projection
  bool class_token = true;
  bool position_table = true;
  RopeKind rope = RopeKind::none;
  double rope_theta = 100;   ///< RoPE's frequencies fall from 1 toward 1 / this
  int rope_grid = 0;         ///< `RopeKind::eva` scales rows and columns to so many; 0 leaves them
  int projection_dim = 0;    ///< CLIP's linear map from the pooled tokens to the embedding
  bool cosine_head = false;  ///< the classifier sees the embedding scaled to length 1
  bool drops_edges = false;  ///< the patches need not fill the image; the rest is ignored

  static constexpr int kMostBlocks = 1024;
  /// Of any other whole number here, and of the tokens.
  static constexpr int kLargestSize = 1 << 20;
  static constexpr double kMostParameters = 0x1p35;

  static ViTConfig tiny(int patch_size = 16) { return sized(patch_size, 192, 12, 3); }
  static ViTConfig small(int patch_size = 16) { return sized(patch_size, 384, 12, 6); }
  static ViTConfig base(int patch_size = 16) { return sized(patch_size, 768, 12, 12); }
  static ViTConfig large(int patch_size = 16) { return sized(patch_size, 1024, 24, 16); }

  /// Calls `visit(name, field)` for each field of a config, const or not.
  template <class Config, class Visit>
  static void for_each_field(Config& config, const Visit& visit) {
    visit("image_size", config.image_size);
    visit("patch_size", config.patch_size);
    visit("num_classes", config.num_classes);
    visit("embed_dim", config.embed_dim);
    visit("depth", config.depth);
    visit("num_heads", config.num_heads);
    visit("mlp_ratio", config.mlp_ratio);
    visit("dropout", config.dropout);
    visit("in_channels", config.in_channels);
    visit("mlp_dim", config.mlp_dim);
    visit("drop_path", config.drop_path);
    visit("layer_norm_eps", config.layer_norm_eps);
    visit("image_width", config.image_width);
    visit("layer_scale", config.layer_scale);
    visit("registers", config.registers);
    visit("pooling", config.pooling);
    visit("pre_norm", config.pre_norm);
    for_each_variant(config, visit);
  }

  /// The same for the fields in which the later encoders differ from a plain ViT.
  template <class Config, class Visit>
  static void for_each_variant(Config& config, const Visit& visit) {
    visit("activation", config.activation);
    visit("gated_mlp", config.gated_mlp);
    visit("mlp_norm", config.mlp_norm);
    visit("attention_norm", config.attention_norm);
    visit("class_token", config.class_token);
    visit("position_table", config.position_table);
    visit("rope", config.rope);
    visit("rope_theta", config.rope_theta);
    visit("rope_grid", config.rope_grid);
    visit("projection_dim", config.projection_dim);
    visit("cosine_head", config.cosine_head);
    visit("drops_edges", config.drops_edges);
  }

  ImageSize input_size() const { return {image_size, image_width != 0 ? image_width : image_size}; }
  void set_input_size(ImageSize size) {
    image_size = static_cast<int>(size.height);
    image_width = size.width == size.height ? 0 : static_cast<int>(size.width);
  }
  /// Patches down and across.
  ImageSize grid() const {
    return {input_size().height / patch_size, input_size().width / patch_size};
  }
  Index num_patches() const { return grid().height * grid().width; }
  Index prefix_tokens() const { return Index{class_token ? 1 : 0} + registers; }
  Index num_tokens() const { return prefix_tokens() + num_patches(); }
  /// How many of the first tokens the pooling reads.
  Index pooled_tokens() const {
    return pooling == Pooling::class_token ? 1 : pooling == Pooling::distilled ? 2 : num_tokens();
  }
  Index pooled_dim() const { return Index{pooling == Pooling::class_and_mean ? 2 : 1} * embed_dim; }
  /// The width of the embedding.
  Index feature_dim() const { return projection_dim != 0 ? projection_dim : pooled_dim(); }
  Index hidden_dim() const { return mlp_dim != 0 ? mlp_dim : mlp_width(embed_dim, mlp_ratio); }

  /// Every reason why no model can be built from this config.
  std::vector<std::string> problems() const {
    std::vector<std::string> found;
    const auto check = [&](bool holds, const auto&... parts) {
      if (!holds) found.push_back(text(parts...));
    };
    for_each_field(*this, [&]<class T>(std::string_view name, T value) {
      if constexpr (std::is_same_v<T, int>) {
        const bool may_be_zero = name == "mlp_dim" || name == "num_classes" ||
                                 name == "image_width" || name == "registers" ||
                                 name == "rope_grid" || name == "projection_dim";
        const int least = may_be_zero ? 0 : 1;
        const int most = name == "depth" ? kMostBlocks : kLargestSize;
        check(value >= least && value <= most, name, " must be between ", least, " and ", most,
              ", not ", value);
      }
    });
    check(layer_scale >= 0 && layer_scale <= 1e6, "layer_scale must be between 0 and 1e6, not ",
          layer_scale);
    check(dropout >= 0 && dropout < 1, "dropout must be at least 0 and below 1, not ", dropout);
    check(drop_path >= 0 && drop_path < 1, "drop_path must be at least 0 and below 1, not ",
          drop_path);
    check(layer_norm_eps >= 1e-30 && layer_norm_eps < 1,
          "layer_norm_eps must be between 1e-30 and 1, not ", layer_norm_eps);
    check(rope_theta >= 1 && rope_theta <= 1e12, "rope_theta must be between 1 and 1e12, not ",
          rope_theta);
    check(gated_mlp || !mlp_norm, "mlp_norm needs gated_mlp");
    check(class_token || (pooling != Pooling::class_token && pooling != Pooling::class_and_mean &&
                          pooling != Pooling::distilled),
          "the pooling ", pooling, " needs class_token");
    check(pooling != Pooling::distilled || (registers == 1 && projection_dim == 0 && !cosine_head),
          "the pooling distilled needs one register, and no projection_dim or cosine_head");
    if (!found.empty()) return found;

    const double hidden = mlp_dim != 0 ? mlp_dim : embed_dim * mlp_ratio;
    check(hidden >= 1 && hidden <= kLargestSize, "mlp_ratio ", mlp_ratio, " gives an MLP of width ",
          hidden);
    for (const auto& [name, side] :
         {std::pair{"image_size ", image_size}, {"image_width ", image_width}}) {
      check(side % patch_size == 0 || (drops_edges && side > patch_size), name, side,
            " is not divisible by patch_size ", patch_size);
    }
    check(embed_dim % num_heads == 0, "embed_dim ", embed_dim, " is not divisible by num_heads ",
          num_heads);
    check(rope == RopeKind::none || embed_dim % (4 * num_heads) == 0,
          "RoPE needs a head size that is a multiple of 4, not ", embed_dim / num_heads);
    check(num_tokens() <= kLargestSize, num_tokens(), " tokens are more than the limit of ",
          kLargestSize);
    const double patch = 1.0 * in_channels * patch_size * patch_size;
    const double block = 4.0 * embed_dim + (gated_mlp ? 3 : 2) * hidden;
    const double weights = embed_dim * (patch + projection_dim + depth * block) +
                           1.0 * num_classes * std::max(embed_dim, projection_dim);
    check(!(weights > kMostParameters), weights, " weights are more than the limit of 2^35");
    return found;
  }

  /// This config, or an error that `who` starts.
  const ViTConfig& checked(std::string_view who) const {
    const std::vector<std::string> found = problems();
    require(found.empty(), who, ": ", join(found, "; "));
    return *this;
  }

  bool operator==(const ViTConfig&) const = default;

  friend std::ostream& operator<<(std::ostream& out, const ViTConfig& c) {
    if (c.image_width != 0) out << c.image_width << " by ";
    out << c.image_size << " px, patch " << c.patch_size << ", width " << c.embed_dim << ", depth "
        << c.depth << ", heads " << c.num_heads << ", MLP " << c.hidden_dim();
    if (c.gated_mlp) out << ", gated";
    if (c.activation != Activation::gelu) out << ", " << c.activation;
    if (c.rope != RopeKind::none) out << ", RoPE";
    if (!c.class_token) out << ", no class token";
    if (c.layer_scale > 0) out << ", LayerScale";
    if (c.registers > 0) out << ", " << c.registers << " registers";
    if (c.pooling != Pooling::class_token) out << ", pooling " << c.pooling;
    if (c.projection_dim > 0) out << ", projected to " << c.projection_dim;
    if (c.dropout > 0) out << ", dropout " << c.dropout;
    if (c.drop_path > 0) out << ", drop path " << c.drop_path;
    return out;
  }

 private:
  static ViTConfig sized(int patch_size, int embed_dim, int depth, int num_heads) {
    ViTConfig config;
    config.patch_size = patch_size;
    config.embed_dim = embed_dim;
    config.depth = depth;
    config.num_heads = num_heads;
    return config;
  }
};

struct Preset {
  std::string_view name;
  ViTConfig config;
};

inline std::array<Preset, 4> presets() {
  return {{{"ViT-Tiny", ViTConfig::tiny()},
           {"ViT-Small", ViTConfig::small()},
           {"ViT-Base", ViTConfig::base()},
           {"ViT-Large", ViTConfig::large()}}};
}

}  // namespace vit
