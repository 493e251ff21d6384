#pragma once

#include <algorithm>
#include <string>

#include <vit/vit.hpp>

namespace examples {

struct MnistPreset {
  vit::ViTConfig model;
  vit::Recipe recipe;
  vit::RandomAffine warp{};
  bool pytorch_init = true;
  std::string expected_accuracy{};  ///< on this data; empty if it has not been measured
};

inline std::string by_data(const vit::Mnist& data, const char* digits, const char* sample,
                           const char* fashion) {
  switch (data.kind) {
    case vit::Mnist::Kind::digits: return digits;
    case vit::Mnist::Kind::digits_sample: return sample;
    case vit::Mnist::Kind::fashion: return fashion;
    default: return "";
  }
}

/// The classic minimal run, with 2,986 parameters.
inline MnistPreset tutorial_preset(const vit::Mnist& data) {
  return {.model = {.image_size = 28,
                    .patch_size = 7,
                    .num_classes = 10,
                    .embed_dim = 16,
                    .depth = 1,
                    .num_heads = 1,
                    .dropout = 0,
                    .in_channels = 1,
                    .mlp_dim = 16},
          .recipe = {.epochs = 5,
                     .batch_size = 64,
                     .optimizer = vit::OptimizerKind::adam,
                     .lr = 0.01,
                     .weight_decay = 0,
                     .schedule = vit::Schedule::constant,
                     .warmup = 0,
                     .clip_norm = 0},
          .expected_accuracy = by_data(data, "85% to 90%", "60% to 76%", "74% to 81%")};
}

/// Chosen on held-out training images, for accuracy in little time.
inline MnistPreset default_preset(const vit::Mnist& data) {
  // A small set needs more passes to get enough updates.
  const auto epochs = static_cast<int>(std::clamp<vit::Index>(160'000 / data.train.size(), 12, 40));
  return {.model = {.image_size = 28,
                    .patch_size = 7,
                    .num_classes = 10,
                    .embed_dim = 64,
                    .depth = 4,
                    .num_heads = 4,
                    .dropout = 0,
                    .in_channels = 1,
                    .mlp_dim = 128},
          .recipe = {.epochs = epochs, .batch_size = 64, .lr = 3e-3, .label_smoothing = 0.1},
          .warp = {.degrees = 10, .zoom = 0.1F, .shift = 2},
          .expected_accuracy = by_data(data, "about 99.2%", "about 97%", "about 88%")};
}

/// A larger model, bent digits and a longer run, for the last few tenths of a percent.
inline MnistPreset best_preset(const vit::Mnist& data) {
  MnistPreset best = default_preset(data);
  best.model.embed_dim = 80;
  best.model.depth = 5;
  best.model.num_heads = 5;
  best.model.mlp_dim = 160;
  best.recipe.epochs *= 7;
  best.recipe.batch_size = 128;
  best.recipe.lr = 2e-3;
  best.recipe.warmup = 0.05;
  best.warp.bend = 2;
  best.expected_accuracy = by_data(data, "about 99.5%", "", "");
  return best;
}

}  // namespace examples
