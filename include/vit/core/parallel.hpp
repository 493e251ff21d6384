/// Sharing work among threads. Sums are cut into parts by their size and the thread count alone,
/// never by timing, so results repeat bit for bit.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>

#include "vit/core/api.hpp"
#include "vit/core/function_ref.hpp"
#include "vit/core/shape.hpp"

#ifdef VIT_DEFINE_IO
#include "vit/core/os.hpp"
#include "vit/core/scoped_value.hpp"
#include "vit/core/thread_pool.hpp"
#endif

namespace vit {

inline constexpr int kMaxThreads = 1024;

/// The most threads that one call uses. It starts at the number of available cores.
VIT_API int num_threads();
VIT_API void set_num_threads(int threads);

/// Into how many parts to cut `items` that cost about `cost_each` float operations: one a thread,
/// fewer if there is too little work to pay for them, and one inside another parallel call.
VIT_API int parallel_parts(Index items, Index cost_each);

/// The threads that a call from here may use.
inline int free_threads() { return parallel_parts(kMaxThreads, Index{1} << 32); }

/// Runs `part(0)` to `part(parts - 1)`, each on a thread of its own where one is free.
/// An exception from a part is rethrown here, after all parts have ended.
VIT_API void run_parts(int parts, FunctionRef<void(int)> part);

/// Runs a caller's whole request. Once there is a request for each thread, it keeps to the caller's
/// thread: sharing its ops would only take cores from the others.
VIT_API void run_request(FunctionRef<void()> request);

/// The items [begin, end).
struct Range {
  Index begin = 0;
  Index end = 0;

  constexpr Index size() const { return end - begin; }

  /// One of `parts` near-equal pieces.
  constexpr Range piece(Index part, Index parts) const {
    return {begin + size() * part / parts, begin + size() * (part + 1) / parts};
  }
};

/// Calls `body(range)` on pieces that together cover [0, items).
template <class Body>
void parallel_for(Index items, Index cost_each, const Body& body) {
  const int parts = parallel_parts(items, cost_each);
  if (parts == 1) return body(Range{0, items});
  run_parts(parts, [&](int part) { body(Range{0, items}.piece(part, parts)); });
}

/// Calls `body(item)` for slow items of uneven cost, such as files. A thread takes the next item as
/// it ends one, so the result must not depend on which thread has which.
template <class Body>
void parallel_each(Index items, const Body& body) {
  std::atomic<Index> next = 0;
  run_parts(static_cast<int>(std::clamp<Index>(items, 1, free_threads())), [&](int /*part*/) {
    for (Index item = next++; item < items; item = next++) body(item);
  });
}

#ifdef VIT_DEFINE_IO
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
  ThreadPool::instance().run(parts, [&](int index) {
    const ScopedValue nested(detail::inside_parallel_part, true);
    part(index);
  });
}

VIT_API void run_request(FunctionRef<void()> request) {
  if (detail::inside_parallel_part) return request();
  static std::atomic<int> running = 0;
  struct Count {
    int with_this = ++running;
    ~Count() { --running; }
  } const count;
  const ScopedValue alone(detail::inside_parallel_part, count.with_this >= num_threads());
  request();
}

#endif

}  // namespace vit
