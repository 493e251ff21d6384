/// The activations with their derivatives, alone and as the gate of a GLU.
#pragma once

#include <numbers>

#include "vit/cpu/elementwise.hpp"

namespace vit::cpu {

struct ValueAndDerivative {
  Vec value;
  Vec derivative;
};

/// x Φ(x) and its derivative Φ(x) + x φ(x), from one exponential. The normal distribution's tail is
/// exp(-x²/2) times a polynomial in 1 / (1 + c|x|), here a minimax fit that is within 7e-8.
VIT_ALWAYS_INLINE ValueAndDerivative gelu(Vec x) {
  constexpr float kDensityAtZero = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
  const Vec bell = exp2(x * x * (-0.5F * kLog2E));
  const Vec t = 1.0F / fma(abs(x), 0.232F, 1.0F);
  const Vec minus_tail_over_bell =
      t * polynomial(t, -0.125999237F, 0.133085528F, -0.690727375F, 0.705789973F, -0.522148955F);
  const Vec cdf = 0.5F + with_sign_of(abs(fma(minus_tail_over_bell, bell, 0.5F)), x);
  return {x * cdf, fma(x * kDensityAtZero, bell, cdf)};
}

/// x Φ(x) to within 6e-5, for a result that is rounded to bf16 or int8. The tail is the eighth
/// power of a polynomial, which needs no exponential and no division.
VIT_ALWAYS_INLINE Vec rough_gelu(Vec x) {
  const Vec size = min(abs(x), 5.0F);
  Vec tail = polynomial(size, 0.916796899F, -0.0898236939F, -0.0355584964F, 0.00243126171F,
                        0.000553075048F);
  VIT_UNROLL for (int i = 0; i < 3; ++i) tail = tail * tail;
  return max(x, 0.0F) - size * tail;
}

/// x σ(u) and its derivative σ + x u′ σ (1 - σ), where 1 - σ = σ exp(-u). The rough form is within
/// 1e-4 of the value, and has no derivative.
template <bool kRough = false>
VIT_ALWAYS_INLINE ValueAndDerivative sigmoid_unit(Vec x, SigmoidUnit unit) {
  x = max(x, -SigmoidUnit::kSaturated);
  const Vec clamped = min(x, SigmoidUnit::kSaturated);
  const Vec square = clamped * clamped;
  const Vec exponent =
      min(clamped * fma(square, -kLog2E * unit.cubic, -kLog2E * unit.linear), 60.0F);
  if constexpr (kRough) return {x / (1.0F + rough_exp2(exponent)), x};
  const Vec odds_against = exp2(exponent);
  const Vec sigmoid = 1.0F / (1.0F + odds_against);
  const Vec x_du = clamped * fma(square, 3 * unit.cubic, unit.linear);
  return {x * sigmoid, fma(x_du * sigmoid, odds_against * sigmoid, sigmoid)};
}

/// `derivative` may be null, and `y` may be `x`. `rough` takes a cheaper formula with no
/// derivative, whose error is below that of low precision.
template <class T>
void activate_rows(Activation activation, bool rough, MatrixOf<T> y, MatrixOf<T> derivative,
                   Matrix x, Index rows, Index columns) {
  const auto for_all = [&](const auto& body) VIT_INLINE_LAMBDA {
    for (Index row = 0; row < rows; ++row) {
      for_each_vec(columns, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
        const ValueAndDerivative out = body(load(x.row(row) + i, lanes));
        store(y.row(row) + i, out.value, lanes);
        if (!rough && derivative.data != nullptr)
          store(derivative.row(row) + i, out.derivative, lanes);
      });
    }
  };
  if (activation == Activation::gelu) {
    if (!rough) return for_all([](Vec z) VIT_INLINE_LAMBDA { return gelu(z); });
    return for_all([](Vec z) VIT_INLINE_LAMBDA { return ValueAndDerivative{rough_gelu(z), z}; });
  }
  const SigmoidUnit unit = SigmoidUnit::of(activation);
  if (!rough) return for_all([unit](Vec z) VIT_INLINE_LAMBDA { return sigmoid_unit(z, unit); });
  for_all([unit](Vec z) VIT_INLINE_LAMBDA { return sigmoid_unit<true>(z, unit); });
}

inline Activated activate(const Tensor& x, Activation activation, bool keep_derivative) {
  Activated out{x.empty_like(), keep_derivative ? x.empty_like() : Tensor{}};
  parallel_elements(x.size(), 6 * kPassCost, [&](Index first, Index count) {
    activate_rows(activation, false, as_matrix(out.y).from(0, first),
                  as_matrix(out.derivative).from(0, first), as_matrix(x).from(0, first), 1, count);
  });
  return out;
}

namespace detail {

/// A row of x holds gates and then as many values. Calls `body(row, gates, derivatives)` with each
/// row's activated gates in fp32, which are still in L1.
inline void for_each_gate_row(const Tensor& x, Activation activation, bool keep_derivative,
                              FunctionRef<void(Index, const float*, const float*)> body) {
  const Index width = x.dim(-1) / 2;
  parallel_for(count_rows(x), 8 * kPassCost * width, [&](Range rows) {
    const Tensor scratch = Tensor::empty({2, round_up(width, kFloatsALine)});
    const Matrix gates = as_matrix(scratch);
    const Matrix derivatives = keep_derivative ? gates.from(1, 0) : Matrix{};
    for (Index row = rows.begin; row < rows.end; ++row) {
      with_type(x.dtype(), [&]<class T>() { copy(gates.data, as_matrix<T>(x).row(row), width); });
      activate_rows(activation, false, gates, derivatives, gates, 1, width);
      body(row, gates.data, derivatives.data);
    }
  });
}

}  // namespace detail

inline Tensor gate(const Tensor& input, Activation activation, DType y_type) {
  const Index width = input.dim(-1) / 2;
  Tensor output = Tensor::empty(input.shape().with(-1, width), y_type);
  with_type(input.dtype(), [&]<class X>() {
    with_type(y_type, [&]<class Y>() {
      const MatrixOf<X> values = as_matrix<X>(input).from(0, width);
      const MatrixOf<Y> y = as_matrix<Y>(output);
      const auto multiply = [&](Index row, const float* gates, const float* /*derivatives*/) {
        transform(y.row(row), width, std::multiplies{}, gates, values.row(row));
      };
      detail::for_each_gate_row(input, activation, false, multiply);
    });
  });
  return output;
}

inline Tensor gate_backward(const Tensor& output_gradient, const Tensor& input,
                            Activation activation) {
  const Index width = input.dim(-1) / 2;
  Tensor gradient = input.empty_like();
  with_type(input.dtype(), [&]<class X>() {
    with_type(output_gradient.dtype(), [&]<class Y>() {
      const MatrixOf<X> values = as_matrix<X>(input).from(0, width);
      const MatrixOf<X> dx = as_matrix<X>(gradient);
      const MatrixOf<Y> dy = as_matrix<Y>(output_gradient);
      const auto multiply = [&](Index row, const float* gates, const float* derivatives) {
        const auto product = [](Vec a, Vec b, Vec c) { return a * b * c; };
        transform(dx.row(row), width, product, dy.row(row), values.row(row), derivatives);
        transform(dx.row(row) + width, width, std::multiplies{}, dy.row(row), gates);
      };
      detail::for_each_gate_row(input, activation, true, multiply);
    });
  });
  return gradient;
}

inline void add_activation_ops(Backend& ops) {
  ops.activate = activate;
  ops.gate = gate;
  ops.gate_backward = gate_backward;
}

}  // namespace vit::cpu
