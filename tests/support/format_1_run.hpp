/// The run whose files are in fixtures/format_1. Those must open in every later version, so neither
/// they nor this run may change.
#pragma once

#include <cmath>

#include <vit/vit.hpp>

namespace vit::test {

struct Format1Run {
  static Tensor images() {
    Tensor all = Tensor::empty({6, 1, 4, 4});
    for (Index i = 0; i < all.size(); ++i) all.data()[i] = static_cast<float>(i * i % 17 - 8) / 8;
    return all;
  }

  FitResult fit(const FitOptions& options) {
    const Recipe recipe{.epochs = 2,
                        .batch_size = 4,
                        .accumulation_steps = 1,
                        .optimizer = OptimizerKind::adamw,
                        .lr = 0.01,
                        .weight_decay = 0.05,
                        .schedule = Schedule::cosine,
                        .warmup = 0.1,
                        .clip_norm = 1,
                        .eps = 1e-4};
    return Trainer(model, recipe).fit(data, data, options);
  }

  TensorDataset data{images(), {0, 1, 2, 0, 1, 2}};
  VisionTransformer model{{.image_size = 4,
                           .patch_size = 2,
                           .num_classes = 3,
                           .embed_dim = 4,
                           .depth = 1,
                           .num_heads = 2,
                           .mlp_ratio = 2,
                           .dropout = 0.1,
                           .in_channels = 1}};
};

}  // namespace vit::test
