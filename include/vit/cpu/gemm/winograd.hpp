/// int8 on AVX2 without VNNI, whose only byte multiplication saturates. The operands are widened to
/// int16, and Winograd's inner product halves the multiplications:
///   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1.
/// The last two terms are summed beforehand, for each row of `a` and each column of `b`. The int32
/// sums may wrap on the way, but end exact.
#pragma once

#include "vit/cpu/gemm/tile.hpp"

namespace vit::cpu {

#ifdef VIT_INT8_WINOGRAD

/// Each word of four int8 becomes two words of two int16.
struct WinogradDot : Int8Dot {
  static constexpr int kSumRegisters = 8;

  const std::int32_t* row_offsets;

  struct Operand {
    __m256i first, second;
  };

  static VIT_ALWAYS_INLINE Operand load_a(const float* at) {
    return {integers(Int8Dot::load_a(at)), integers(Int8Dot::load_a(at + 1))};
  }
  static VIT_ALWAYS_INLINE Operand load_b(const float* at) {
    return {integers(load(at)), integers(load(at + kPanelWidth))};
  }

  VIT_ALWAYS_INLINE Vec zero(Index row, Index column) const {
    return as_vec(_mm256_add_epi32(integers(load_bytes(column_offsets + column)),
                                   _mm256_set1_epi32(row_offsets[row])));
  }

  static VIT_ALWAYS_INLINE Vec step(Operand a, Operand b, Vec sums) {
    const __m256i products =
        _mm256_madd_epi16(_mm256_add_epi16(a.first, b.second), _mm256_add_epi16(a.second, b.first));
#ifdef __GNUC__
    // With the intrinsic, GCC 12 copies the sums between registers, and spills some.
    asm("vpaddd %1, %0, %0" : "+x"(sums.lanes) : "x"(products));
    return sums;
#else
    return as_vec(_mm256_add_epi32(integers(sums), products));
#endif
  }

  /// Widens rows [rows, words] in place; each has room for twice that. Writes each one's offset.
  static Matrix widen_a(Matrix a, std::int32_t* offsets, Index rows, Index words) {
    for (Index row = 0; row < rows; ++row) {
      __m256i sums = _mm256_setzero_si256();
      for (Index word = words - kLanes / 2; word >= 0; word -= kLanes / 2) {
        const __m256i wide = _mm256_cvtepi8_epi16(
            _mm_loadu_si128(reinterpret_cast<const __m128i*>(a.row(row) + word)));
        store(a.row(row) + 2 * word, as_vec(wide));
        sums = _mm256_sub_epi32(sums, _mm256_madd_epi16(wide, _mm256_srli_epi64(wide, 32)));
      }
      const auto lanes = std::bit_cast<std::array<std::int32_t, kLanes>>(sums);
      offsets[row] = lanes[0] + lanes[2] + lanes[4] + lanes[6];
    }
    return {a.data, a.row_stride, 2};
  }

  /// Widens a panel [words, kPanelWidth] into [words, 2, kPanelWidth]. Writes each column's offset.
  static Matrix widen_b(float* to, std::int32_t* offsets, Matrix b, Index words) {
    // Puts two bytes of each word into the upper halves of its int16, for a shift to sign-extend.
    const __m256i first_two = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13));
    const __m256i last_two = _mm256_add_epi8(first_two, _mm256_set1_epi8(2));
    __m256i sums[kPanelVecs] = {};
    for (Index word = 0; word < words; ++word) {
      VIT_UNROLL for (int v = 0; v < kPanelVecs; ++v) {
        const __m256i bytes = integers(load(b.row(word) + v * kLanes));
        const __m256i first = _mm256_srai_epi16(_mm256_shuffle_epi8(bytes, first_two), 8);
        const __m256i second = _mm256_srai_epi16(_mm256_shuffle_epi8(bytes, last_two), 8);
        store(to + 2 * word * kPanelWidth + v * kLanes, as_vec(first));
        store(to + (2 * word + 1) * kPanelWidth + v * kLanes, as_vec(second));
        sums[v] = _mm256_sub_epi32(sums[v], _mm256_madd_epi16(first, second));
      }
    }
    std::memcpy(offsets, sums, sizeof sums);
    return {to, 2 * kPanelWidth};
  }

 private:
  static VIT_ALWAYS_INLINE __m256i integers(Vec x) { return _mm256_castps_si256(x.lanes); }
};

using BestInt8Dot = WinogradDot;

#else

using BestInt8Dot = Int8Dot;

#endif

}  // namespace vit::cpu
