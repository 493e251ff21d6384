#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "vit/core/error.hpp"

#ifdef __has_feature
#if __has_feature(address_sanitizer)
#define VIT_ADDRESS_SANITIZER
#endif
#endif

namespace vit {

struct MemoryStats {
  std::size_t live_bytes = 0;
  std::size_t peak_live_bytes = 0;  ///< summed over threads
  std::size_t cached_bytes = 0;
  std::size_t system_allocations = 0;
};

/// Keeps freed blocks for reuse, so that a steady loop asks the system for nothing. Each thread
/// takes from an arena of its own: locks are uncontended, and the block it gets is the one most
/// likely to be in its cache. An arena that must grow first drops a cache larger than its peak use.
/// A pool must outlive its blocks.
class MemoryPool {
 public:
#if defined(__SANITIZE_ADDRESS__) || defined(VIT_ADDRESS_SANITIZER)
  static constexpr bool kEnabled = false;  // reuse and rounding would hide faults
#else
  static constexpr bool kEnabled = true;
#endif

  using Allocate = void* (*)(std::size_t bytes);
  using Release = void (*)(void* block);

  /// A graph goes on using the blocks that were freed while it was recorded, so its pool keeps all.
  enum class Cache : std::uint8_t { bounded, keep_all };

  MemoryPool(Allocate allocate, Release release, Cache cache = Cache::bounded)
      : allocate_(allocate), release_(release), bounded_(cache == Cache::bounded) {}
  ~MemoryPool() { release_cache(); }
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;

  std::shared_ptr<void> take(std::size_t bytes) {
    if (!kEnabled && bounded_) return {allocate_(bytes), release_};
    const SizeClass size = size_class(bytes);
    Arena& arena = arenas_[own_arena()];
    return {take_making_room(arena, size),
            [&arena, size](void* block) { arena.put_back(block, size); }};
  }

  /// Hands every unused block back to the system.
  void release_cache() {
    for (Arena& arena : arenas_) {
      const std::lock_guard lock(arena.mutex);
      drop_cache(arena);
    }
  }

  void reset_peak() {
    for (Arena& arena : arenas_) {
      const std::lock_guard lock(arena.mutex);
      arena.stats.peak_live_bytes = arena.stats.live_bytes;
    }
  }

  MemoryStats stats() {
    MemoryStats total;
    for (Arena& arena : arenas_) {
      const std::lock_guard lock(arena.mutex);
      total.live_bytes += arena.stats.live_bytes;
      total.peak_live_bytes += arena.stats.peak_live_bytes;
      total.cached_bytes += arena.stats.cached_bytes;
      total.system_allocations += arena.stats.system_allocations;
    }
    return total;
  }

 private:
  static constexpr int kArenas = 64;
  static constexpr std::size_t kCacheAlwaysAllowed = std::size_t{32} << 20;

  struct SizeClass {
    std::size_t index;
    std::size_t bytes;
  };

  struct alignas(128) Arena {
    std::mutex mutex;
    std::vector<std::vector<void*>> unused;  // by size class
    MemoryStats stats;

    void put_back(void* block, SizeClass size) {
      const std::lock_guard lock(mutex);
      unused[size.index].push_back(block);
      stats.live_bytes -= size.bytes;
      stats.cached_bytes += size.bytes;
    }
  };

  /// Eight sizes for each doubling, from 128 bytes up.
  static SizeClass size_class(std::size_t bytes) {
    const std::size_t last_byte = std::max<std::size_t>(bytes, 128) - 1;
    const auto shift = static_cast<std::size_t>(std::bit_width(last_byte)) - 4;
    const std::size_t steps = last_byte >> shift;  // 8 to 15
    return {shift * 8 + steps, (steps + 1) << shift};
  }

  /// The least used arena when the thread first asked, so short-lived threads share a warm one.
  static int own_arena() {
    static std::array<std::atomic<int>, kArenas> users;
    struct Lease {
      int arena = static_cast<int>(std::min_element(users.begin(), users.end()) - users.begin());
      Lease() { ++users[arena]; }
      ~Lease() { --users[arena]; }
    };
    thread_local const int arena = [] {
      thread_local const Lease lease;
      return lease.arena;
    }();
    return arena;
  }

  void* take_from(Arena& arena, SizeClass size) {
    const std::lock_guard lock(arena.mutex);
    MemoryStats& stats = arena.stats;
    if (arena.unused.size() <= size.index) arena.unused.resize(size.index + 1);
    std::vector<void*>& unused = arena.unused[size.index];
    void* block = nullptr;
    if (unused.empty()) {
      const bool hoarding = stats.cached_bytes > stats.peak_live_bytes + kCacheAlwaysAllowed;
      if (hoarding && bounded_) drop_cache(arena);
      block = allocate_(size.bytes);
      ++stats.system_allocations;
    } else {
      block = unused.back();
      unused.pop_back();
      stats.cached_bytes -= size.bytes;
    }
    stats.live_bytes += size.bytes;
    stats.peak_live_bytes = std::max(stats.peak_live_bytes, stats.live_bytes);
    return block;
  }

  void* take_making_room(Arena& arena, SizeClass size) {
    try {
      return take_from(arena, size);
    } catch (const Error&) {
      if (!bounded_) throw;
      release_cache();
      return take_from(arena, size);
    }
  }

  void drop_cache(Arena& arena) {
    for (std::vector<void*>& blocks : arena.unused) {
      for (void* block : blocks) release_(block);
      blocks.clear();
    }
    arena.stats.cached_bytes = 0;
  }

  Allocate allocate_;
  Release release_;
  bool bounded_;
  std::array<Arena, kArenas> arenas_;
};

}  // namespace vit
