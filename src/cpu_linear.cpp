// A variant of the CPU's ops that differs from VIT_BASE_VARIANT only in its int8 instruction. It
// has its own linear layers, and shares the code of all other ops.
#include "vit/cpu/backend.hpp"
#include "vit/cpu/linear.hpp"

namespace vit::cpu {

extern const Variant VIT_BASE_VARIANT;

static Backend make_backend() {
  Backend ops = VIT_BASE_VARIANT.make_backend();
  add_linear_ops(ops);
  return ops;
}

extern constinit const Variant VIT_VARIANT{kCompiledFor, make_backend, unsupported_gemm_reason,
                                           packet_instruction_set};

}  // namespace vit::cpu
