/// With VIT_CPU=all the loops over pixels are compiled for the baseline, and the hot ones again for
/// wider vectors.
#pragma once

#ifdef VIT_CPU_ALL
#include "vit/cpu/dispatch.hpp"
#endif

namespace vit::detail {

/// Calls `body.operator()<channels>()`, so that a pixel's size is known at compile time.
template <class Body>
void with_channels(int channels, const Body& body) {
  if (channels == 1) return body.template operator()<1>();
  if (channels == 3) return body.template operator()<3>();
  body.template operator()<4>();
}

#ifdef VIT_CPU_ALL
// Only what is inlined here gets these instructions; any other copy of it stays the baseline's.
template <class Loop>
[[gnu::target("avx2"), gnu::flatten]] void run_with_avx2(Loop loop) {
  loop();
}

template <class Loop>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl"), gnu::flatten]] void run_with_avx512(
    Loop loop) {
  loop();
}
#endif

/// Calls `loop()`, as compiled for the vectors that the CPU's ops use.
template <class Loop>
void vectorized(Loop loop) {
#ifdef VIT_CPU_ALL
  const cpu::Extensions& available = cpu::chosen_variant().needs;
  if (available.avx512f) return run_with_avx512(loop);
  if (available.avx2) return run_with_avx2(loop);
#endif
  loop();
}

}  // namespace vit::detail
