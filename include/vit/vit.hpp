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
#include "vit/data/augmentation.hpp"
#include "vit/data/cifar.hpp"
#include "vit/data/image_folder.hpp"
#include "vit/data/loader.hpp"
#include "vit/data/mnist.hpp"
#include "vit/io/image_file.hpp"
#include "vit/io/json_text.hpp"
#include "vit/models/attention_maps.hpp"
#include "vit/models/builder.hpp"
#include "vit/models/model_folder.hpp"
#include "vit/models/vision_transformer.hpp"
#include "vit/models/weights.hpp"
#include "vit/nn/gelu.hpp"
#include "vit/nn/gradient_check.hpp"
#include "vit/nn/sequential.hpp"
#include "vit/train/clip.hpp"
#include "vit/train/evaluate.hpp"
#include "vit/train/loss.hpp"
#include "vit/train/optimizer.hpp"
#include "vit/train/run_folder.hpp"
#include "vit/train/scores.hpp"
#include "vit/train/trainer.hpp"

namespace vit::detail {
inline const bool cpu_is_registered = Device::add("cpu", cpu::CpuDriver::open);
}

#pragma pop_macro("min")
#pragma pop_macro("max")
#pragma pop_macro("small")
