/// Sharing work among threads. Sums are cut into parts by their size and the thread count alone,
/// never by timing, so results repeat bit for bit.
#pragma once

#include <algorithm>
#include <atomic>

#include "vit/core/api.hpp"
#include "vit/core/function_ref.hpp"
#include "vit/core/shape.hpp"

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

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/core/parallel.impl.hpp"
#endif
