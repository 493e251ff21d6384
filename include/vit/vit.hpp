/// vit: Vision Transformers in C++20. This is the one header to include.
#pragma once

// The macros of <windows.h>.
#pragma push_macro("min")
#pragma push_macro("max")
#pragma push_macro("small")
#undef min
#undef max
#undef small

#include "vit/cpu/driver.hpp"
#include "vit/data/cifar.hpp"
#include "vit/data/image_folder.hpp"
#include "vit/data/image_table.hpp"
#include "vit/data/loader.hpp"
#include "vit/data/masked_images.hpp"
#include "vit/data/mnist.hpp"
#include "vit/image/augmentation.hpp"
#include "vit/image/image_file.hpp"
#include "vit/io/json_text.hpp"
#include "vit/models/attention_maps.hpp"
#include "vit/models/backbone_with_head.hpp"
#include "vit/models/builder.hpp"
#include "vit/models/model_folder.hpp"
#include "vit/models/vision_transformer.hpp"
#include "vit/nn/gelu.hpp"
#include "vit/nn/gradient_check.hpp"
#include "vit/nn/loss.hpp"
#include "vit/nn/sequential.hpp"
#include "vit/nn/upsample.hpp"
#include "vit/nn/weights.hpp"
#include "vit/optim/clip.hpp"
#include "vit/optim/optimizer.hpp"
#include "vit/train/fit_head.hpp"
#include "vit/train/multi_label.hpp"
#include "vit/train/regression.hpp"
#include "vit/train/run_folder.hpp"
#include "vit/train/saved_run.hpp"
#include "vit/train/segmentation.hpp"
#include "vit/train/trainer.hpp"

namespace vit::detail {
inline const bool cpu_is_registered = Device::add("cpu", cpu::CpuDriver::open);
}

#pragma pop_macro("min")
#pragma pop_macro("max")
#pragma pop_macro("small")
