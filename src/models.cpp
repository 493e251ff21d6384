// vit::compiled: models and their folders.
#include "vit/io/json_text.impl.hpp"
#include "vit/io/safetensors.impl.hpp"
#include "vit/models/builder.impl.hpp"
#include "vit/models/model_folder.impl.hpp"
#include "vit/models/vision_transformer.impl.hpp"
#include "vit/models/vision_transformer_passes.impl.hpp"
