// vit::compiled: threads, files and models.
#include "vit/core/os.impl.hpp"
#include "vit/core/parallel.impl.hpp"
#include "vit/data/idx.impl.hpp"
#include "vit/data/mnist.impl.hpp"
#include "vit/io/png.impl.hpp"
#include "vit/io/safetensors.impl.hpp"
#include "vit/models/builder.impl.hpp"
#include "vit/models/vision_transformer.impl.hpp"
