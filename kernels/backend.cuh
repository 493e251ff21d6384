#pragma once

#include "kernels/activation.cuh"
#include "kernels/adam.cuh"
#include "kernels/attention.cuh"
#include "kernels/cross_entropy.cuh"
#include "kernels/elementwise.cuh"
#include "kernels/l2_normalize.cuh"
#include "kernels/layer_norm.cuh"
#include "kernels/linear.cuh"
#include "kernels/lora.cuh"
#include "kernels/rope.cuh"
#include "kernels/token_matching.cuh"
#include "kernels/token_merging.cuh"
#include "kernels/token_subset.cuh"
#include "kernels/tokens.cuh"
#include "kernels/upsample.cuh"

namespace vit::cuda {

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

}  // namespace vit::cuda
