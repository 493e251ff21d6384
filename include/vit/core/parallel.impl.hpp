#pragma once

#include <atomic>
#include <cmath>

#include "vit/core/os.hpp"
#include "vit/core/parallel.hpp"
#include "vit/core/scoped_value.hpp"
#include "vit/core/thread_pool.hpp"

namespace vit {
namespace detail {

inline thread_local bool inside_parallel_part = false;

inline std::atomic<int>& thread_limit() {
  static std::atomic<int> limit{std::min(os::available_cores(), kMaxThreads)};
  return limit;
}

}  // namespace detail

VIT_API int num_threads() { return detail::thread_limit().load(std::memory_order_relaxed); }

VIT_API void set_num_threads(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "set_num_threads: ", threads,
          " is not between 1 and ", kMaxThreads);
  detail::thread_limit() = threads;
}

VIT_API int parallel_parts(Index items, Index cost_each) {
  if (detail::inside_parallel_part) return 1;
  // Handing out a part costs about this much, so the time is least at the square root. Even small
  // ops are shared: each thread then finds its rows of the last op's output in its own cache.
  constexpr double kCostOfAHandOver = 30'000;
  const double cost = static_cast<double>(items) * static_cast<double>(cost_each);
  const Index worthwhile = std::min(items, static_cast<Index>(std::sqrt(cost / kCostOfAHandOver)));
  return static_cast<int>(std::clamp<Index>(worthwhile, 1, num_threads()));
}

VIT_API void run_parts(int parts, FunctionRef<void(int)> part) {
  if (parts == 1) return part(0);
  // Never destroyed: a static object's destructor may still run a model.
  static auto& pool = *new ThreadPool;
  pool.run(parts, [&](int index) {
    const ScopedValue nested(detail::inside_parallel_part, true);
    part(index);
  });
}

}  // namespace vit
