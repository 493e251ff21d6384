/// A CUDA card on the CPU, for tests. It stands in for the CUDA runtime, cuBLASLt and the few
/// instructions in kernels/platform.cuh, and is as hostile as their documentation allows:
///
/// - each warp runs as far ahead of the others as barriers let it, in a seeded random order;
/// - a stream's work is put off until something waits for it;
/// - fresh memory holds NaNs, and so does the target of an asynchronous copy until its wait;
/// - a barrier that a thread misses, a bad address or too much shared memory is a fault.
///
/// VIT_EMULATED_CARD chooses it: 70, 75, 80, 89 (the default), 90 or none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

#include <cuda_runtime_api.h>

namespace emulator {

struct Counters {
  std::size_t allocations = 0;
  std::size_t host_waits = 0;  ///< for a whole stream or the device
  std::size_t launches = 0;    ///< of single kernels, outside graphs
  std::size_t graph_launches = 0;
  std::size_t wide_shared_accesses = 0;  ///< by `ldmatrix` and `cp.async`
  std::size_t bank_conflicts = 0;        ///< among those
};

Counters& counters();

/// What a kernel or a library call does wrong. It makes every later call of the runtime fail.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void expect(bool holds, const char* what) {
  if (!holds) throw Fault(what);
}

// The runtime.
int capability();
std::size_t most_shared_bytes();
bool is_device_memory(const void* start, std::size_t bytes);
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
cudaError_t launch(cudaStream_t stream, std::function<void()> kernel, unsigned blocks, int threads,
                   int shared_bytes, int allowed_shared_bytes);

/// Runs a kernel at once. It throws a `Fault`.
void run_grid(const std::function<void()>& kernel, unsigned blocks, int threads, int shared_bytes);

// Inside a kernel.
int thread_index();
int block_index();
std::byte* shared_memory();
bool is_shared_memory(const void* start, std::size_t bytes);
void sync_block();

inline constexpr int kWarp = 32;

/// An instruction that a whole warp runs together, given each lane's operands.
using WarpInstruction = void (*)(void* const (&lanes)[kWarp]);
void run_with_warp(WarpInstruction instruction, void* operands);

/// Holds a write back until this thread's `wait_for_copies`.
void delay_copy(void* to, const void* bytes16);
void wait_for_copies();

float shuffle(float value, int lane);
void copy_async(void* to, const void* from, bool real);
void load_matrices(std::uint32_t (&out)[4], const void* row, bool transposed);
void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1);

}  // namespace emulator
