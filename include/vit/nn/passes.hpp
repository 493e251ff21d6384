#pragma once

#include <algorithm>
#include <mutex>

#include "vit/core/tensor.hpp"

namespace vit {

/// `infer(batch)` for a model on the CPU that keeps its samples apart, `pass_size` samples at a
/// time. Each thread takes whole passes through the model: it waits for no other between ops, its
/// activations stay in its cache, and memory does not grow with the batch.
inline Tensor infer_in_passes(const Tensor& batch, Index pass_size,
                              FunctionRef<Tensor(const Tensor&)> infer) {
  const Index count = batch.dim(0);
  const Index threads = free_threads();
  if (count < threads || (threads == 1 && count <= pass_size)) return infer(batch);

  Tensor all;
  std::once_flag allocated;
  const auto take = [&](Range samples) {
    const Tensor result = infer(batch.slice(samples.begin, samples.end));
    std::call_once(allocated, [&] { all = result.empty_like(result.shape().with(0, count)); });
    all.slice(samples.begin, samples.end).copy_from(result);
  };
  const Range even{0, count / threads * threads};
  const Index passes = ceil_div(count / threads, pass_size);
  run_parts(static_cast<int>(threads), [&](int thread) {
    for (Index pass = 0; pass < passes; ++pass)
      take(even.piece(thread, threads).piece(pass, passes));
  });
  if (even.end < count) take({even.end, count});  // with each op shared among the threads
  return all;
}

}  // namespace vit
