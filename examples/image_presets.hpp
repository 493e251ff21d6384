#pragma once

#include <vit/vit.hpp>

namespace examples {

struct ImagePreset {
  vit::Recipe recipe;
  vit::Augmentation augmentation;
};

inline ImagePreset from_scratch_preset() {
  return {{.epochs = 100, .batch_size = 64, .lr = 3e-4, .weight_decay = 0.3, .min_lr = 1e-6},
          vit::Augmentation::full()};
}

/// At 32 pixels a small crop or a turn leaves too little of the object, so mixing does their work.
inline ImagePreset cifar_preset() {
  return {{.epochs = 200,
           .batch_size = 128,
           .lr = 1e-3,
           .warmup = 0.05,
           .min_lr = 1e-6,
           .label_smoothing = 0.1,
           .mix = {.mixup = 0.8, .cutmix = 1}},
          {.crop_scale = 0.6, .flip = 0.5, .jitter = 0.2, .erasing = 0.25}};
}

/// A slow head would make the backbone do its learning, at the cost of the features.
inline ImagePreset fine_tuning_preset() {
  return {{.epochs = 3, .batch_size = 16, .lr = 1e-5, .layer_decay = 0.75, .head_lr = 1e-3},
          vit::Augmentation::light()};
}

/// Adapters start from zero and have few directions, so they need a far higher rate than weights.
inline ImagePreset lora_preset() {
  return {{.epochs = 3, .batch_size = 16, .lr = 3e-4, .head_lr = 1e-3}, vit::Augmentation::light()};
}

/// For `--freeze` by gradient steps. A head alone can learn much faster, since there are no
/// features to spoil.
inline ImagePreset frozen_preset() {
  return {{.epochs = 5, .batch_size = 16, .lr = 1e-3}, vit::Augmentation::light()};
}

}  // namespace examples
