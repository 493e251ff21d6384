/// Heavy functions are declared in `name.hpp` and defined in `name.impl.hpp`. Header-only, the
/// first includes the second. With `vit::compiled`, the library holds the definitions.
#pragma once

#ifdef VIT_COMPILED
#define VIT_API
#else
#define VIT_API inline
#endif

#ifdef _MSC_VER
#define VIT_ALWAYS_INLINE __forceinline
#define VIT_NEVER_INLINE __declspec(noinline)
#else
#define VIT_ALWAYS_INLINE inline __attribute__((always_inline))
#define VIT_NEVER_INLINE __attribute__((noinline))
#endif
