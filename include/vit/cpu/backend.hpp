#pragma once

#include <string>

#include "vit/core/api.hpp"
#include "vit/core/backend.hpp"
#include "vit/cpu/extensions.hpp"

#ifdef VIT_DEFINE_CPU
#include "vit/cpu/activation.hpp"
#include "vit/cpu/adam.hpp"
#include "vit/cpu/attention.hpp"
#include "vit/cpu/cross_entropy.hpp"
#include "vit/cpu/elementwise.hpp"
#include "vit/cpu/l2_normalize.hpp"
#include "vit/cpu/layer_norm.hpp"
#include "vit/cpu/linear.hpp"
#include "vit/cpu/lora.hpp"
#include "vit/cpu/rope.hpp"
#include "vit/cpu/token_matching.hpp"
#include "vit/cpu/token_merging.hpp"
#include "vit/cpu/token_subset.hpp"
#include "vit/cpu/tokens.hpp"
#include "vit/cpu/upsample.hpp"
#endif

namespace vit::cpu {

/// The CPU's ops as compiled for one instruction set. It is data, so that a CPU too old to run them
/// can read it.
struct Variant {
  Extensions needs;
  Backend (*make_backend)();
  /// Why GEMMs in this precision are unavailable, or no faster than fp32. Empty if supported.
  std::string (*unsupported_reason)(DType precision);
  /// The vector instructions that the ops use, such as "AVX2".
  const char* (*vector_instructions)();
};

#ifdef VIT_DEFINE_CPU
inline Backend make_backend() {
  Backend ops;
  add_activation_ops(ops);
  add_adam_ops(ops);
  add_attention_ops(ops);
  add_cross_entropy_ops(ops);
  add_elementwise_ops(ops);
  add_l2_normalize_ops(ops);
  add_layer_norm_ops(ops);
  add_linear_ops(ops);
  add_lora_ops(ops);
  add_rope_ops(ops);
  add_token_matching_ops(ops);
  add_token_merging_ops(ops);
  add_token_subset_ops(ops);
  add_tokens_ops(ops);
  add_upsample_ops(ops);
  return ops;
}

// With VIT_CPU=all, each variant has a name of its own.
#ifndef VIT_VARIANT
#define VIT_VARIANT only_variant
#endif
extern VIT_API constinit const Variant VIT_VARIANT{kCompiledFor, make_backend,
                                                   unsupported_gemm_reason, packet_instruction_set};
#endif

}  // namespace vit::cpu
