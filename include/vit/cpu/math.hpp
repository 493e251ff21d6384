#pragma once

#include <cstdint>
#include <numbers>

#include "vit/core/dropout_mask.hpp"
#include "vit/cpu/bf16.hpp"

namespace vit::cpu {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

/// The polynomial with these coefficients, lowest power first.
template <class... Higher>
VIT_ALWAYS_INLINE Vec polynomial(Vec x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return lowest;
  } else {
    return fma(polynomial(x, higher...), x, lowest);
  }
}

/// 2^x for x below 127, to a relative error of 2e-7 (a minimax fit on [-1/2, 1/2]).
/// It stops at 2^-60, so that multiplying by it stays clear of the slow subnormal numbers.
VIT_ALWAYS_INLINE Vec exp2(Vec x) {
  x = max(x, -60.0F);
  const Vec whole = round(x);
  return power_of_two(whole) * polynomial(x - whole, 1.0F, 0.693146978F, 0.24022242F, 0.0555073377F,
                                          0.00967151753F, 0.00132647352F);
}

/// The same to 1e-4, for a result that is rounded to bf16.
VIT_ALWAYS_INLINE Vec rough_exp2(Vec x) {
  x = max(x, -60.0F);
  const Vec whole = round(x);
  return power_of_two(whole) *
         polynomial(x - whole, 1.0F, 0.693283121F, 0.242213268F, 0.0550095027F);
}

/// The dropout factors of a register's worth of elements.
VIT_ALWAYS_INLINE Vec factors(const SampleMask& mask, Index first_element) {
  float values[kLanes];
  // The compiler vectorises this loop only if it does not unroll it first.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC unroll 1
#endif
  for (std::uint32_t lane = 0; lane < kLanes; ++lane) {
    values[lane] = mask.factor(static_cast<std::uint32_t>(first_element) + lane);
  }
  return load(values);
}

/// The dropout of one row of a tensor that is seen as [samples · rows a sample, width].
class RowMask {
 public:
  RowMask(const DropoutMask& mask, Index row, Index rows_a_sample, Index width)
      : sample_(mask.of_sample(row / rows_a_sample)), first_element_(row % rows_a_sample * width) {}

  VIT_ALWAYS_INLINE Vec at(Index column) const { return factors(sample_, first_element_ + column); }

 private:
  SampleMask sample_;
  Index first_element_;
};

inline float sum(const float* x, Index count) {
  Vec total = 0.0F;
  for_each_vec(count, [&](Index i, auto lanes) VIT_INLINE_LAMBDA { total += load(x + i, lanes); });
  return sum_of_lanes(total);
}

VIT_ALWAYS_INLINE float dot(const float* a, const float* b, Index count) {
  Vec total = 0.0F;
  for_each_vec(count, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
    total = fma(load(a + i, lanes), load(b + i, lanes), total);
  });
  return sum_of_lanes(total);
}

template <class To, class From>
VIT_ALWAYS_INLINE void copy(To* to, const From* from, Index count) {
  for_each_vec(count, [&](Index i, auto lanes)
                          VIT_INLINE_LAMBDA { store(to + i, load(from + i, lanes), lanes); });
}

/// out[i] = formula(inputs[i]...). `out` may be one of the inputs.
template <class Out, class Formula, class... Inputs>
VIT_ALWAYS_INLINE void transform(Out* out, Index count, const Formula& formula,
                                 const Inputs*... inputs) {
  for_each_vec(count, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
    store(out + i, formula(load(inputs + i, lanes)...), lanes);
  });
}

/// Writes 2^((x - shift) · scale), and returns its sum.
VIT_ALWAYS_INLINE float softmax_numerators(float* out, const float* x, Index count, float shift,
                                           float scale) {
  Vec total = 0.0F;
  for_each_vec(count, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
    const Vec power = first_lanes(exp2((load(x + i, lanes) - shift) * scale), lanes);
    store(out + i, power, lanes);
    total += power;
  });
  return sum_of_lanes(total);
}

/// Writes the softmax of `x · scale` in base 2, and returns the log₂ of its denominator.
inline float softmax_row(float* out, const float* x, Index count, float scale) {
  Vec largest = x[0];
  for_each_vec(count, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
    largest = max(first_lanes(load(x + i, lanes), lanes, largest), largest);
  });
  const float shift = max_of_lanes(largest);
  const float total = softmax_numerators(out, x, count, shift, scale);
  transform(
      out, count, [inverse = 1 / total](Vec power) { return power * inverse; }, out);
  return shift * scale + std::log2(total);
}

}  // namespace vit::cpu
