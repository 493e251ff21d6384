/// Takes the place of kernels/platform.cuh, so that a C++ compiler builds the kernels for the
/// emulator.
#pragma once

#include <cmath>

#include <cublasLt.h>
#include <cuda_bf16.h>

#include "emulator.hpp"

#define VIT_DEVICE inline
#define VIT_DEVICE_UNROLL
#define VIT_BLAS(function) (&(function))

namespace vit::cuda {

using emulator::block_index;
using emulator::copy_async;
using emulator::mma;
using emulator::shared_memory;
using emulator::shuffle;
using emulator::sync_block;
using emulator::thread_index;
using emulator::wait_for_copies;

template <class Kernel>
inline int allowed_shared_bytes = 48 << 10;

template <class Kernel>
cudaError_t allow_shared_memory() {
  if (Kernel::kSharedBytes > emulator::most_shared_bytes()) return cudaErrorInvalidValue;
  allowed_shared_bytes<Kernel> = Kernel::kSharedBytes;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t compiled_for(int& capability) {
  capability = emulator::capability();
  return cudaSuccess;
}

template <class Kernel>
cudaError_t launch_on(cudaStream_t stream, Kernel kernel, unsigned blocks) {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4096);
  return emulator::launch(stream, kernel, blocks, Kernel::kThreads, Kernel::kSharedBytes,
                          allowed_shared_bytes<Kernel>);
}

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

template <bool kTransposed>
void load_matrices(std::uint32_t (&out)[4], const void* row) {
  emulator::load_matrices(out, row, kTransposed);
}

}  // namespace vit::cuda
