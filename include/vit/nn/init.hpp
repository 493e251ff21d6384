/// Initial weights, all from `manual_seed`'s stream.
#pragma once

#include <array>
#include <cmath>
#include <numbers>
#include <string_view>

#include "vit/core/scoped_value.hpp"
#include "vit/nn/layer.hpp"

namespace vit {
namespace detail {

/// A model that is about to be loaded needs no values, and one that is only counted no memory.
enum class Initialization : std::uint8_t { values, memory_only, shapes_only };
inline thread_local Initialization initialization = Initialization::values;

inline Tensor uninitialized(const Shape& shape) {
  return initialization == Initialization::shapes_only ? Tensor::wrap<float>(nullptr, shape)
                                                       : Tensor::empty(shape);
}

/// Evenly spaced quantiles of a standard normal that is cut at ±2, by Newton's method.
inline const auto& truncated_normal_quantiles() {
  static const auto quantiles = [] {
    std::array<float, 1025> table{};
    const double mass = std::erf(std::numbers::sqrt2);
    double x = -std::numbers::sqrt2;  // the quantile / √2
    for (std::size_t i = 0; i < table.size(); ++i) {
      const double wanted = mass * (2.0 * static_cast<double>(i) / (table.size() - 1) - 1);
      for (int step = 0; step < 4; ++step) {
        x -= (std::erf(x) - wanted) * std::exp(x * x) / (2 * std::numbers::inv_sqrtpi);
      }
      table[i] = static_cast<float>(x * std::numbers::sqrt2);
    }
    return table;
  }();
  return quantiles;
}

}  // namespace detail

inline Tensor constant(const Shape& shape, float value) {
  return detail::initialization == detail::Initialization::values ? Tensor::full(shape, value)
                                                                  : detail::uninitialized(shape);
}

/// A normal distribution, cut at two deviations to either side.
inline Tensor truncated_normal(const Shape& shape, float deviation = 0.02F) {
  if (detail::initialization != detail::Initialization::values) return detail::uninitialized(shape);
  const auto& quantiles = detail::truncated_normal_quantiles();
  return Tensor::sampled(shape, [&](Random& random) {
    const float position = random.uniform() * (quantiles.size() - 1);
    const auto below = static_cast<std::size_t>(position);
    const float share = position - static_cast<float>(below);
    return deviation * (quantiles[below] + share * (quantiles[below + 1] - quantiles[below]));
  });
}

/// Uniform between -bound and bound.
inline Tensor uniform(const Shape& shape, float bound) {
  if (detail::initialization != detail::Initialization::values) return detail::uninitialized(shape);
  return Tensor::sampled(shape, [bound](Random& random) { return random.uniform(-bound, bound); });
}

/// Draws the weights again as PyTorch's modules do by default: uniform in ±1/√inputs, and in
/// attention a Xavier-uniform QKV and zero biases. Tokens and `pos_embed` are standard normal.
inline void init_like_pytorch(Layer& model) {
  float bias_bound = 0;  // set by the weight that comes before the bias
  bool after_qkv = false;
  for (const Parameter& parameter : model.parameters()) {
    const std::string_view name = parameter.name();
    const Tensor& value = parameter.value();
    if (name.ends_with("_token") || name.ends_with("pos_embed")) {
      value.copy_from(Tensor::randn(value.shape()));
    } else if (name.ends_with("weight") && value.rank() > 1) {
      const auto outputs = static_cast<float>(value.dim(0));
      const float inputs = static_cast<float>(value.size()) / outputs;
      const bool is_qkv = name.ends_with("qkv.weight");
      const float bound = std::sqrt(is_qkv ? 6 / (inputs + outputs) : 1 / inputs);
      value.copy_from(uniform(value.shape(), bound));
      bias_bound = is_qkv || after_qkv ? 0 : bound;
      after_qkv = is_qkv;
    } else if (name.ends_with("weight")) {
      bias_bound = 0;  // a norm's
    } else if (name.ends_with("bias")) {
      value.copy_from(uniform(value.shape(), std::exchange(bias_bound, 0)));
    }
  }
}

}  // namespace vit
