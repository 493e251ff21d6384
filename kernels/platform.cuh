/// All that the kernels take from the GPU itself: launches, barriers and PTX. The tests' emulator
/// has a file of this name too, and runs every other file here unchanged.
#pragma once

#include <cstddef>
#include <cstdint>

#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include "vit/core/error.hpp"

#define VIT_DEVICE __device__ __forceinline__
#define VIT_DEVICE_UNROLL _Pragma("unroll")

/// cuBLASLt is half a gigabyte, so it is opened with the card and a run on the CPU never
/// maps it.
#define VIT_BLAS(function) reinterpret_cast<decltype(&function)>(vit::cuda::blas_symbol(#function))

namespace vit::cuda {

inline void* blas_symbol(const char* name) {
  static void* const library = [] {
    void* opened = dlopen(text("libcublasLt.so.", CUBLAS_VER_MAJOR).c_str(), RTLD_NOW);
    if (opened == nullptr) fail("cuda: cannot open cuBLASLt: ", dlerror());
    return opened;
  }();
  void* symbol = dlsym(library, name);
  require(symbol != nullptr, "cuda: this cuBLASLt has no ", name);
  return symbol;
}

/// The sizes are in the kernel's name, where scripts/kernel_resources.py finds them.
template <class Kernel, int kThreads = Kernel::kThreads, int kSharedBytes = Kernel::kSharedBytes>
__global__ void __launch_bounds__(kThreads) run(const __grid_constant__ Kernel kernel) {
  kernel();
}

template <class Kernel>
cudaError_t allow_shared_memory() {
  return cudaFuncSetAttribute(run<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              Kernel::kSharedBytes);
}

/// The architecture that the kernel's source was compiled for, which may be older than the card's.
template <class Kernel>
cudaError_t compiled_for(int& capability) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, run<Kernel>);
  capability = attributes.ptxVersion;
  return status;
}

template <class Kernel>
cudaError_t launch_on(cudaStream_t stream, Kernel kernel, unsigned blocks) {
  void* arguments[] = {&kernel};
  return cudaLaunchKernel(run<Kernel>, blocks, Kernel::kThreads, arguments, Kernel::kSharedBytes,
                          stream);
}

VIT_DEVICE int thread_index() { return threadIdx.x; }
VIT_DEVICE int block_index() { return blockIdx.x; }
VIT_DEVICE void sync_block() { __syncthreads(); }

VIT_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(128) std::byte memory[];
  return memory;
}

/// The value that `lane` holds. The whole warp must call it.
VIT_DEVICE float shuffle(float value, int lane) { return __shfl_sync(0xffffffff, value, lane); }

VIT_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

VIT_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Starts a copy of 16 bytes to shared memory, or of 16 zeros unless `real`.
VIT_DEVICE void copy_async(void* to, const void* from, bool real) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(real ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(to) = real ? *static_cast<const uint4*>(from) : uint4{};
#endif
}

/// Waits for all of this thread's copies.
VIT_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/// Loads four 8×8 matrices of 16-bit elements. Lane 8r + j gives the address of row j of matrix r.
template <bool kTransposed>
VIT_DEVICE void load_matrices(std::uint32_t (&out)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

/// c [16, 8] += a [16, 16] · b [16, 8], in bf16 on the tensor cores.
VIT_DEVICE void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                    std::uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  __trap();  // such a card is never given bf16
#endif
}

}  // namespace vit::cuda
