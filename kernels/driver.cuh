#pragma once

#include <memory>

#include "kernels/backend.cuh"
#include "kernels/uploads.cuh"
#include "vit/core/scoped_value.hpp"

namespace vit::cuda {

/// Recorded ops, with the memory of the tensors that they made on the way.
class CudaGraph final : public Graph {
 public:
  /// The pool of the graph that this thread is recording, if it is.
  static inline thread_local MemoryPool* recording_pool = nullptr;

  explicit CudaGraph(FunctionRef<void()> work) {
    card();
    const OwnStream side = own_stream();
    Asides asides;
    // The relaxed mode lets the pool allocate meanwhile.
    check(cudaStreamBeginCapture(side.get(), cudaStreamCaptureModeRelaxed), "record a graph");
    std::exception_ptr error;
    try {
      const ScopedValue on_the_side(capturing_stream, side.get());
      const ScopedValue own_memory(recording_pool, pool_.get());
      const ScopedValue with_branches(Asides::recording, &asides);
      try {
        work();
      } catch (...) {
        error = std::current_exception();
      }
      Asides::join_all();
    } catch (const Error&) {
      error = error ? error : std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(side.get(), &graph);
    const Recorded recorded(graph, cudaGraphDestroy);
    if (error) std::rethrow_exception(error);
    check(status, "record a graph");

    cudaGraphExec_t ready = nullptr;
    check(cudaGraphInstantiate(&ready, graph, 0), "prepare a graph");
    ready_.reset(ready);
  }

  void replay() override { check(cudaGraphLaunch(ready_.get(), card().stream), "launch a graph"); }

 private:
  using Recorded = std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)>;

  /// A pool that a tensor still points into cannot be freed.
  static void delete_if_unused(MemoryPool* pool) {
    if (pool->stats().live_bytes == 0) delete pool;
  }

  std::unique_ptr<MemoryPool, void (*)(MemoryPool*)> pool_{
      new MemoryPool(allocate, release, MemoryPool::Cache::keep_all), delete_if_unused};
  std::unique_ptr<CUgraphExec_st, cudaError_t (*)(cudaGraphExec_t)> ready_{nullptr,
                                                                           cudaGraphExecDestroy};
};

/// Every op runs on one stream, so a block that goes back to the pool may be used again at once.
class CudaDriver final : public Driver {
 public:
  /// The one driver. It is never destroyed, because static tensors may outlive any static object.
  static Driver& open() {
    static Driver& driver = *new CudaDriver;
    return driver;
  }

  std::string description() const override {
    return text("cuda (", card_.name, ", sm_", card_.capability, ")");
  }
  const Backend& backend() const override { return backend_; }
  MemoryPool& pool() override {
    return CudaGraph::recording_pool != nullptr ? *CudaGraph::recording_pool : pool_;
  }

  std::string obstacle_to(DType precision) const override {
    if (activation_type(precision) == precision) return "";
    return precision == DType::bf16 ? "that needs sm_80" : "a card computes in fp32 or bf16";
  }

  DType activation_type(DType precision) const override {
    return precision == DType::bf16 && build().capability >= 80 ? DType::bf16 : DType::f32;
  }

  void copy(void* to, const void* from, std::size_t bytes, Direction direction) override {
    if (bytes == 0) return;
    Asides::join_all();
    if (direction == Direction::within) {
      return check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream()), "copy");
    }
    require(capturing_stream == nullptr, "cuda: a graph cannot record a copy to or from the host");
    if (direction == Direction::from_host) return uploads_.copy(to, from, bytes);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream()), "copy to the host");
    synchronize();
  }

  void zero(void* data, std::size_t bytes) override {
    Asides::join_all();
    check(cudaMemsetAsync(data, 0, bytes, stream()), "zero memory");
  }
  void synchronize() override {
    check(cudaStreamSynchronize(card().stream), "finish the card's work");
  }

  bool is_recording() const override { return capturing_stream != nullptr; }
  std::unique_ptr<Graph> record(FunctionRef<void()> work) override {
    return std::make_unique<CudaGraph>(work);
  }

 private:
  /// A build for other cards, or a missing cuBLASLt, must fail here, so that `Device::best` can
  /// take the CPU.
  CudaDriver() : Driver("cuda", false) {
    build();
    Blas::instance();
  }

  const Card& card_ = card();  // first, so that a missing card is what gets reported

  CudaBackend backend_;
  MemoryPool pool_{allocate, release};
  Uploads uploads_;
};

}  // namespace vit::cuda
