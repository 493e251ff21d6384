/// The ops again, as slowly and plainly as possible, in doubles.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "support/support.hpp"

namespace vit::test::reference {

/// Row-major.
struct Matrix {
  Index rows;
  Index columns;
  Doubles values = Doubles(rows * columns);

  /// A tensor, as rows of its last dimension.
  static Matrix of(const Tensor& x) { return {x.size() / x.dim(-1), x.dim(-1), doubles(x)}; }

  template <class Element>
  static Matrix from(Index rows, Index columns, const Element& element) {
    Matrix out{rows, columns};
    for (Index i = 0; i < rows * columns; ++i) out.values[i] = element(i / columns, i % columns);
    return out;
  }

  double& operator()(Index row, Index column) { return values[row * columns + column]; }
  double operator()(Index row, Index column) const { return values[row * columns + column]; }

  /// A matrix of this size, made of `element(row, column)`.
  template <class Element>
  Matrix like(const Element& element) const {
    return from(rows, columns, element);
  }

  Matrix transposed() const {
    return from(columns, rows, [&](Index i, Index j) { return (*this)(j, i); });
  }

  Matrix operator*(const Matrix& other) const {
    return from(rows, other.columns, [&](Index i, Index j) {
      double sum = 0;
      for (Index k = 0; k < columns; ++k) sum += (*this)(i, k) * other(k, j);
      return sum;
    });
  }

  /// Element by element. A single row or column of `other` is repeated.
  template <class Op>
  Matrix combined(const Matrix& other, const Op& op) const {
    return like([&](Index i, Index j) {
      return op((*this)(i, j), other(i % other.rows, j % other.columns));
    });
  }

  Matrix operator+(const Matrix& other) const { return combined(other, std::plus{}); }
  Matrix operator-(const Matrix& other) const { return combined(other, std::minus{}); }
  Matrix times(const Matrix& other) const { return combined(other, std::multiplies{}); }

  template <class Function>
  Matrix map(const Function& function) const {
    return like([&](Index i, Index j) { return function((*this)(i, j)); });
  }

  Matrix scaled(double factor) const { return times({1, 1, {factor}}); }
  Matrix row_sums() const { return *this * Matrix{columns, 1, Doubles(columns, 1)}; }
  Matrix row_means() const { return row_sums().scaled(1 / static_cast<double>(columns)); }
  Matrix column_sums() const { return transposed().row_sums().transposed(); }
};

inline double gelu(double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }

inline double gelu_derivative(double x) {
  return std::erfc(-x / std::numbers::sqrt2) / 2 +
         x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
}

inline double activated(Activation activation, double x) {
  if (activation == Activation::gelu) return gelu(x);
  if (activation == Activation::gelu_tanh)
    return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
  return x / (1 + std::exp(activation == Activation::quick_gelu ? -1.702 * x : -x));
}

inline Matrix activated(Activation activation, const Matrix& x) {
  return x.map([&](double value) { return activated(activation, value); });
}

/// By central differences, which are good to 1e-9.
inline Matrix derivative(Activation activation, const Matrix& x) {
  return x.map([&](double value) {
    const double step = 1e-5 * std::max(1.0, std::abs(value));
    return (activated(activation, value + step) - activated(activation, value - step)) / (2 * step);
  });
}

inline Matrix softmax(const Matrix& x) {
  const Matrix largest = Matrix::from(x.rows, 1, [&](Index row, Index) {
    return *std::max_element(x.values.begin() + row * x.columns,
                             x.values.begin() + (row + 1) * x.columns);
  });
  const Matrix powers = (x - largest).map([](double value) { return std::exp(value); });
  return powers.combined(powers.row_sums(), std::divides{});
}

/// For each row, the first of its largest elements.
inline std::vector<std::int32_t> argmax(const Matrix& x) {
  std::vector<std::int32_t> best;
  for (auto row = x.values.begin(); row != x.values.end(); row += x.columns)
    best.push_back(static_cast<std::int32_t>(std::max_element(row, row + x.columns) - row));
  return best;
}

/// What dropout multiplies each element of a tensor of this shape by.
inline Matrix dropout_factors(const DropoutMask& mask, const Shape& shape) {
  const Index a_sample = shape.elements() / shape[0];
  return Matrix::from(shape.elements() / shape[-1], shape[-1], [&](Index row, Index column) {
    const Index element = row * shape[-1] + column;
    return mask.of_sample(element / a_sample)
        .factor(static_cast<std::uint32_t>(element % a_sample));
  });
}

struct LayerNorm {
  LayerNorm(const Matrix& x, double eps)
      : centred(x - x.row_means()),
        scale(centred.times(centred).row_means().map(
            [&](double variance) { return 1 / std::sqrt(variance + eps); })),
        standard(centred.times(scale)) {}

  Matrix backward(const Matrix& d_standard) const {
    const Matrix along = standard.times(d_standard.times(standard).row_means());
    return (d_standard - d_standard.row_means() - along).times(scale);
  }

  Matrix centred;
  Matrix scale;
  Matrix standard;
};

/// One head. `kept` holds the dropout factors, [queries, keys]. `key_bias` is one row.
struct Attention {
  Attention(const Matrix& q, const Matrix& k, const Matrix& v, const Matrix& kept, const Matrix& dy,
            const Matrix& key_bias = {1, 1})
      : scale(1 / std::sqrt(static_cast<double>(q.columns))),
        weights(softmax((q * k.transposed()).scaled(scale) + key_bias)),
        y(weights.times(kept) * v),
        d_weights((dy * v.transposed()).times(kept)),
        d_scores(weights.times(d_weights - weights.times(d_weights).row_sums()).scaled(scale)),
        dq(d_scores * k),
        dk(d_scores.transposed() * q),
        dv(weights.times(kept).transposed() * dy) {}

  double scale;
  Matrix weights, y, d_weights, d_scores, dq, dk, dv;
};

}  // namespace vit::test::reference
