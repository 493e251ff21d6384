// What the tests of the ops and the layers need of the library, without zlib or stb.

#define CATCH_CONFIG_MAIN
#include "support/support.hpp"
#include "vit/core/os.impl.hpp"
#include "vit/core/parallel.impl.hpp"
#include "vit/io/safetensors.impl.hpp"
#include "vit/models/vision_transformer.impl.hpp"
#include "vit/models/vision_transformer_passes.impl.hpp"

TEST_CASE("the ops are NEON's") { CHECK(vit::Device::cpu().description() == "cpu (NEON)"); }
