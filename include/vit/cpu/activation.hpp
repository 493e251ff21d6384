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

/// A row of x holds gates and then as many values. For each register of them this calls
/// `body(activated gates, values, row, column, lanes)`.
template <class T, class Body>
void for_all_gates(const Tensor& x, Activation activation, const Body& body) {
  const Index width = x.dim(-1) / 2;
  parallel_for(count_rows(x), 8 * kPassCost * width, [&](Range rows) {
    const T* gates = elements<T>(x);
    const bool is_gelu = activation == Activation::gelu;
    const SigmoidUnit unit = SigmoidUnit::of(activation);
    const Body own = body;  // which no store can alias
    for (Index row = rows.begin; row < rows.end; ++row) {
      for_each_vec(width, [&, width](Index i, auto lanes) VIT_INLINE_LAMBDA {
        const Index at = 2 * row * width + i;
        const Vec z = load(gates + at, lanes);
        own(is_gelu ? gelu(z) : sigmoid_unit(z, unit), load(gates + at + width, lanes), row, i,
            lanes);
      });
    }
  });
}

}  // namespace detail

inline Tensor gate(const Tensor& x, Activation activation, DType y_type) {
  Tensor output = Tensor::empty(x.shape().with(-1, x.dim(-1) / 2), y_type);
  with_type(x.dtype(), [&]<class X>() {
    with_type(y_type, [&]<class Y>() {
      const MatrixOf<Y> y = as_matrix<Y>(output);
      detail::for_all_gates<X>(
          x, activation,
          [y](ValueAndDerivative gates, Vec values, Index row, Index i, auto lanes)
              VIT_INLINE_LAMBDA { store(y.row(row) + i, gates.value * values, lanes); });
    });
  });
  return output;
}

inline Tensor gate_backward(const Tensor& output_gradient, const Tensor& x, Activation activation) {
  Tensor gradient = x.empty_like();
  with_type(x.dtype(), [&]<class X>() {
    with_type(output_gradient.dtype(), [&]<class Y>() {
      const MatrixOf<X> dx = as_matrix<X>(gradient);
      const MatrixOf<Y> dy = as_matrix<Y>(output_gradient);
      detail::for_all_gates<X>(x, activation,
                               [dx, dy](ValueAndDerivative gates, Vec values, Index row, Index i,
                                        auto lanes) VIT_INLINE_LAMBDA {
                                 const Vec d = load(dy.row(row) + i, lanes);
                                 store(dx.row(row) + i, d * values * gates.derivative, lanes);
                                 store(dx.row(row) + dy.row_stride + i, d * gates.value, lanes);
                               });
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
