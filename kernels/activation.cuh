/// The activations with their derivatives, alone and as the gate of a GLU.
#pragma once

#include "kernels/dropout.cuh"
#include "kernels/vector.cuh"
#include "vit/core/backend.hpp"

namespace vit::cuda {

template <int V>
struct ValueAndDerivative {
  Floats<V> value;
  Floats<V> derivative;
};

/// The normal distribution's tail is its density times a polynomial, to within 7.5e-8 (Abramowitz
/// and Stegun, 26.2.17), so one exponential serves the value and the derivative.
struct Gelu {
  template <int V>
  VIT_DEVICE ValueAndDerivative<V> operator()(const Floats<V>& z) const {
    constexpr float kLog2OfPeak = -1.3257480647F;  // of 1 / √(2π)

    ValueAndDerivative<V> out;
    VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) {
      const float density = fast_exp2(fmaf(z[i] * (-0.5F * kLog2E), z[i], kLog2OfPeak));
      const float t = fast_reciprocal(fmaf(fabsf(z[i]), 0.2316419F, 1));
      float series = fmaf(t, 1.330274429F, -1.821255978F);
      series = fmaf(t, fmaf(t, fmaf(t, series, 1.781477937F), -0.356563782F), 0.319381530F);
      const float tail = density * t * series;
      const float cdf = z[i] < 0 ? tail : 1 - tail;
      out.value[i] = z[i] * cdf;
      out.derivative[i] = fmaf(z[i], density, cdf);
    }
    return out;
  }
};

/// z σ(u) and its derivative σ + z u′ σ (1 - σ), where 1 - σ = σ exp(-u).
struct TimesSigmoid {
  SigmoidUnit unit;

  template <int V>
  VIT_DEVICE ValueAndDerivative<V> operator()(const Floats<V>& z) const {
    constexpr float kSaturated = SigmoidUnit::kSaturated;

    ValueAndDerivative<V> out;
    VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) {
      const float x = z[i] < -kSaturated ? -kSaturated : z[i];  // fmaxf would lose a NaN
      const float clamped = fminf(x, kSaturated);
      const float square = clamped * clamped;
      const float u = clamped * fmaf(square, unit.cubic, unit.linear);
      const float odds_against = fast_exp2(fminf(u * -kLog2E, 60));
      const float sigmoid = fast_reciprocal(1 + odds_against);
      const float du = fmaf(square, 3 * unit.cubic, unit.linear);
      out.value[i] = x * sigmoid;
      out.derivative[i] = fmaf(clamped * du * sigmoid, odds_against * sigmoid, sigmoid);
    }
    return out;
  }
};

/// Calls `body(formula)` with one of the two above.
template <class Body>
void with_formula(Activation activation, const Body& body) {
  if (activation == Activation::gelu) return body(Gelu{});
  body(TimesSigmoid{SigmoidUnit::of(activation)});
}

/// Writes y = dropout(formula(x + bias)), and its derivative. `bias` and `derivative` may be null.
template <class T, class Formula>
struct ActivationOutput {
  T* y;
  T* derivative;
  const float* bias;
  TensorMask dropout;
  Formula formula;

  ActivationOutput(const Activated& out, const Tensor& biases, const DropoutMask& mask,
                   Formula activation)
      : y(elements<T>(out.y)),
        derivative(elements<T>(out.derivative)),
        bias(elements(biases)),
        dropout(TensorMask::of(out.y, mask)),
        formula(activation) {}

  template <int V>
  VIT_DEVICE Floats<V> bias_at(Index column) const {
    return bias != nullptr ? load<V>(bias + column) : Floats<V>{};
  }

  /// `z` has its bias.
  template <bool kMayDrop, int V>
  VIT_DEVICE void write(Index at, const Floats<V>& z) const {
    auto [value, dy_dz] = formula(z);
    if (kMayDrop && dropout.mask.active()) {
      const Floats<V> kept = dropout.factors<V>(at);
      value = value * kept;
      dy_dz = dy_dz * kept;
    }
    store(y + at, value);
    if (derivative != nullptr) store(derivative + at, dy_dz);
  }
};

template <class T, int V, class Formula>
struct BiasActivation {
  const T* x;
  Index width;
  ActivationOutput<T, Formula> out;

  VIT_DEVICE void operator()(Index item) const {
    const Index at = item * V;
    out.template write<true>(at, load<V>(x + at) + out.template bias_at<V>(at % width));
  }
};

/// `y` may be `x`.
inline Activated bias_activation(const Tensor& y, const Tensor& x, const Tensor& bias,
                                 const Epilogue& epilogue, bool keep_derivative) {
  Activated out{y, keep_derivative ? x.empty_like() : Tensor{}};
  with_formula(epilogue.activation, [&]<class Formula>(Formula formula) {
    with_vectors(x, is_vectorizable(x.dim(-1), x, bias), [&]<class T, int V>() {
      for_each(x.size() / V,
               BiasActivation<T, V, Formula>{
                   elements<T>(x), x.dim(-1), {out, bias, epilogue.dropout, formula}});
    });
  });
  return out;
}

inline Activated activate(const Tensor& x, Activation activation, bool keep_derivative) {
  return bias_activation(x.empty_like(), x, {}, {activation}, keep_derivative);
}

/// A row of x holds `width` gates and then as many values. Forward if `dx` is null.
template <class T, int V, class Formula>
struct Gate {
  const T* x;
  T* y;  // the output in forward, and its gradient in backward
  T* dx;
  Index width;
  Formula formula;

  VIT_DEVICE void operator()(Index item) const {
    const Index in_y = item * V;
    const Index at = in_y + in_y / width * width;
    const ValueAndDerivative<V> gates = formula(load<V>(x + at));
    const Floats<V> values = load<V>(x + at + width);
    if (dx == nullptr) return store(y + in_y, gates.value * values);
    const Floats<V> dy = load<V>(y + in_y);
    store(dx + at, dy * values * gates.derivative);
    store(dx + at + width, dy * gates.value);
  }
};

inline void run_gate(const Tensor& x, const Tensor& y, const Tensor& dx, Activation activation) {
  with_formula(activation, [&]<class Formula>(Formula formula) {
    with_vectors(x, is_vectorizable(y.dim(-1), x, y), [&]<class T, int V>() {
      for_each(y.size() / V, Gate<T, V, Formula>{elements<T>(x), elements<T>(y), elements<T>(dx),
                                                 y.dim(-1), formula});
    });
  });
}

inline Tensor gate(const Tensor& x, Activation activation, DType y_type) {
  Tensor y = Tensor::empty(x.shape().with(-1, x.dim(-1) / 2), y_type, x.device());
  run_gate(x, y, {}, activation);
  return y;
}

inline Tensor gate_backward(const Tensor& dy, const Tensor& x, Activation activation) {
  Tensor dx = x.empty_like();
  run_gate(x, dy, dx, activation);
  return dx;
}

inline void add_activation_ops(Backend& ops) {
  ops.activate = activate;
  ops.gate = gate;
  ops.gate_backward = gate_backward;
}

}  // namespace vit::cuda
