/// The GEMM's one instruction, in each precision. Operands are words of 32 bits, which hold one
/// fp32, two bf16 or four int8 that follow each other along K. `step` adds to each lane of the sums
/// the dot product of that lane's two words.
#pragma once

#include "vit/cpu/bf16.hpp"

namespace vit::cpu {

/// A step takes one word of `a`, in every lane, and one register of `b`.
struct WordOperands {
  static VIT_ALWAYS_INLINE Vec load_a(const float* at) {
    float word;  // whose bytes may have been written as another type
    std::memcpy(&word, at, sizeof word);
    return word;
  }
  static VIT_ALWAYS_INLINE Vec load_b(const float* at) { return load(at); }
};

struct Fp32Dot : WordOperands {
  static constexpr Index kPerWord = 1;
  static constexpr int kSumRegisters = kRegisters * 3 / 4;

  VIT_ALWAYS_INLINE Vec zero(Index /*row*/, Index /*column*/) const { return 0.0F; }
  static VIT_ALWAYS_INLINE Vec step(Vec a, Vec b, Vec sums) { return fma(a, b, sums); }
  VIT_ALWAYS_INLINE Vec finish(Vec sums, Index /*row*/, Index /*column*/) const { return sums; }
};

struct Bf16Dot : Fp32Dot {
  static constexpr Index kPerWord = 2;

#if defined(VIT_BF16_AVX512)
  static VIT_ALWAYS_INLINE Vec step(Vec a, Vec b, Vec sums) {
    return Vec::of(_mm512_dpbf16_ps(sums.lanes, reinterpret_cast<__m512bh>(a.lanes),
                                    reinterpret_cast<__m512bh>(b.lanes)));
  }
#elif defined(VIT_BF16_NEON)
  static VIT_ALWAYS_INLINE Vec step(Vec a, Vec b, Vec sums) {
    return Vec::of(
        vbfdotq_f32(sums.lanes, vreinterpretq_bf16_f32(a.lanes), vreinterpretq_bf16_f32(b.lanes)));
  }
#else
  static Vec step(Vec a, Vec b, Vec sums) = delete;
#endif
};

/// The dot for operands of a storage type.
template <class T>
using DotOf = std::conditional_t<std::is_same_v<T, Bf16>, Bf16Dot, Fp32Dot>;

// In int8 both operands are between -127 and 127, and `kInt8Offset` is added to each byte of `a`.
// `kInt8Temporaries` is the number of registers that a step needs besides its operands.
#if defined(EIGEN_VECTORIZE_AVX512) && defined(__AVX512VNNI__)

inline constexpr bool kHasInt8 = true;
inline constexpr int kInt8Offset = 128;  // VNNI multiplies unsigned bytes by signed ones
inline constexpr int kInt8Temporaries = 0;
VIT_ALWAYS_INLINE Vec int8_step(Vec a, Vec b, Vec sums) {
  // With the intrinsic, GCC 12 copies every sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.lanes) : "v"(a.lanes), "v"(b.lanes));
  return sums;
}

#elif !defined(EIGEN_VECTORIZE_AVX512) && defined(__AVXVNNI__)

inline constexpr bool kHasInt8 = true;
inline constexpr int kInt8Offset = 128;
inline constexpr int kInt8Temporaries = 0;
VIT_ALWAYS_INLINE Vec int8_step(Vec a, Vec b, Vec sums) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.lanes) : "x"(a.lanes), "x"(b.lanes));
  return sums;
}

#elif defined(EIGEN_VECTORIZE_AVX512) && defined(__AVX512BW__)

inline constexpr bool kHasInt8 = true;
inline constexpr int kInt8Offset = 0;
inline constexpr int kInt8Temporaries = 4;
/// |a| times b with a's sign: a pair of those is at most 2 · 127², so the int16 cannot saturate.
VIT_ALWAYS_INLINE Vec int8_step(Vec a, Vec b, Vec sums) {
  const __m512i x = _mm512_castps_si512(a.lanes);
  const __m512i w = _mm512_castps_si512(b.lanes);
  const __m512i pairs = _mm512_maddubs_epi16(
      _mm512_abs_epi8(x),
      _mm512_mask_sub_epi8(w, _mm512_movepi8_mask(x), _mm512_setzero_si512(), w));
  return as_vec(_mm512_add_epi32(_mm512_castps_si512(sums.lanes),
                                 _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))));
}

#elif !defined(EIGEN_VECTORIZE_AVX512) && defined(__AVX2__)

#define VIT_INT8_WINOGRAD  // winograd.hpp has the step
inline constexpr bool kHasInt8 = true;
inline constexpr int kInt8Offset = 0;
inline constexpr int kInt8Temporaries = 0;
Vec int8_step(Vec a, Vec b, Vec sums);  // never called

#elif defined(__ARM_FEATURE_DOTPROD) && EIGEN_ARCH_ARM64

inline constexpr bool kHasInt8 = true;
inline constexpr int kInt8Offset = 0;
inline constexpr int kInt8Temporaries = 0;
VIT_ALWAYS_INLINE Vec int8_step(Vec a, Vec b, Vec sums) {
  return as_vec(vdotq_s32(vreinterpretq_s32_f32(sums.lanes), vreinterpretq_s8_f32(a.lanes),
                          vreinterpretq_s8_f32(b.lanes)));
}

#else

inline constexpr bool kHasInt8 = false;
inline constexpr int kInt8Offset = 0;
inline constexpr int kInt8Temporaries = 0;
Vec int8_step(Vec a, Vec b, Vec sums);  // never called

#endif

/// The sums are int32 until `finish` scales them. The arrays by column are in whole registers.
struct Int8Dot : WordOperands {
  static constexpr Index kPerWord = 4;
  static constexpr int kSumRegisters = kRegisters * 3 / 4 - kInt8Temporaries;

  const float* row_scales;
  const float* column_scales;
  const std::int32_t* column_offsets;  ///< which take `kInt8Offset` out again

  VIT_ALWAYS_INLINE Vec zero(Index /*row*/, Index column) const {
    return load_bytes(column_offsets + column);
  }
  static VIT_ALWAYS_INLINE Vec step(Vec a, Vec b, Vec sums) { return int8_step(a, b, sums); }
  VIT_ALWAYS_INLINE Vec finish(Vec sums, Index row, Index column) const {
    return from_int32(sums) * load(column_scales + column) * row_scales[row];
  }
};

}  // namespace vit::cpu
