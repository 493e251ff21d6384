#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "vit/core/function_ref.hpp"
#include "vit/core/shape.hpp"

namespace vit {

struct LbfgsOptions {
  /// It has converged when five iterations lower the value by less than this share of it.
  double tolerance = 1e-6;
  int most_iterations = 1000;
  double first_step = 1;  ///< along the gradient; about 1 over the largest curvature
  std::size_t memory = 10;
};

struct LbfgsResult {
  double value = 0;
  int iterations = 0;
  bool converged = false;
};

/// Returns the value at `x`, and overwrites `gradient`.
using Objective = FunctionRef<double(std::span<const float> x, std::span<float> gradient)>;

namespace detail {

inline double inner_product(std::span<const float> a, std::span<const float> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                               [](double x, double y) { return x * y; });
}

inline void add_scaled(std::span<float> total, std::span<const float> x, double factor) {
  const auto rounded = static_cast<float>(factor);
  for (std::size_t i = 0; i < total.size(); ++i) total[i] += rounded * x[i];
}

/// What the last few steps imply about the inverse of the Hessian.
class InverseHessian {
 public:
  explicit InverseHessian(const LbfgsOptions& options)
      : memory_(options.memory), scale_(options.first_step) {}

  /// A step `s`, and the change `y` of the gradient along it.
  void add(std::vector<float> s, std::vector<float> y) {
    const double sy = inner_product(s, y);
    if (!(sy > 0)) return;  // flat, or lost in the rounding
    scale_ = sy / inner_product(y, y);
    if (pairs_.size() == memory_) pairs_.pop_front();
    pairs_.push_back({std::move(s), std::move(y), sy});
  }

  /// The two-loop recursion.
  std::vector<float> times(std::vector<float> v) const {
    std::vector<double> alphas(pairs_.size());
    for (std::size_t i = pairs_.size(); i-- > 0;) {
      alphas[i] = inner_product(pairs_[i].s, v) / pairs_[i].sy;
      add_scaled(v, pairs_[i].y, -alphas[i]);
    }
    for (float& element : v) element *= static_cast<float>(scale_);
    for (std::size_t i = 0; i < pairs_.size(); ++i)
      add_scaled(v, pairs_[i].s, alphas[i] - inner_product(pairs_[i].y, v) / pairs_[i].sy);
    return v;
  }

 private:
  struct Pair {
    std::vector<float> s, y;
    double sy;
  };

  std::size_t memory_;
  double scale_;
  std::deque<Pair> pairs_;
};

}  // namespace detail

/// Moves `x` to the minimum of a smooth convex function, by L-BFGS with a backtracking line search.
inline LbfgsResult minimize(std::vector<float>& x, Objective objective,
                            const LbfgsOptions& options = {}) {
  using detail::add_scaled;
  constexpr int kWindow = 5;
  constexpr int kMostBacktracks = 20;
  constexpr double kArmijo = 1e-4;
  constexpr double kRounding = 1e-6;  // of a value that was computed in fp32

  detail::InverseHessian inverse(options);
  std::vector<float> gradient(x.size());
  std::vector<double> values{objective(x, gradient)};
  for (int iteration = 0; iteration < options.most_iterations; ++iteration) {
    const double value = values.back();
    if (!std::isfinite(value)) return {value, iteration, false};
    if (iteration >= kWindow &&
        values[iteration - kWindow] - value <= options.tolerance * std::abs(value))
      return {value, iteration, true};

    const std::vector<float> ascent = inverse.times(gradient);
    const double decrease = detail::inner_product(gradient, ascent);  // of a whole step, if linear
    std::vector<float> next;
    std::vector<float> next_gradient(x.size());
    double step = 1;
    for (int backtracks = 0;; ++backtracks, step /= 3) {
      if (backtracks == kMostBacktracks) return {value, iteration, true};  // nothing is lower
      add_scaled(next = x, ascent, -step);
      const double reached = objective(next, next_gradient);
      if (!(reached <= value - kArmijo * step * decrease + kRounding * std::abs(value))) continue;
      values.push_back(reached);
      break;
    }

    std::vector<float> s = next;
    std::vector<float> y = next_gradient;
    add_scaled(s, std::exchange(x, std::move(next)), -1);
    add_scaled(y, std::exchange(gradient, std::move(next_gradient)), -1);
    inverse.add(std::move(s), std::move(y));
  }
  return {values.back(), options.most_iterations, false};
}

}  // namespace vit
