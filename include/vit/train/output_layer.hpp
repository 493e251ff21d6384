#pragma once

#include <vector>

#include "vit/nn/layer.hpp"

namespace vit::detail {

/// The `Linear` that a model ends in, through which its outputs [B, K] can be given other units.
class OutputLayer {
 public:
  OutputLayer(const Layer& model, Index outputs) : parameters_(model.parameters()) {
    // A distilled DeiT averages two.
    const bool two = !parameters_.empty() && parameters_.back().name() == "head_dist.bias";
    const Index count = two ? 4 : 2;
    require(std::ssize(parameters_) >= count, kRequirement);
    parameters_.erase(parameters_.begin(), parameters_.end() - count);
    for (Index i = 0; i < count; ++i) {
      const Shape& shape = parameters_[i].shape();
      require(shape.rank() == 2 - i % 2 && shape[0] == outputs, kRequirement);
      before_.push_back(parameters_[i].value().to_vector());
    }
  }

  /// Makes output k `scale[k]` times what it was when this object was made, plus `shift[k]`.
  void transform(const std::vector<double>& scale, const std::vector<double>& shift) const {
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      std::vector<float> values = before_[i];
      const std::size_t row = values.size() / scale.size();
      const bool is_bias = i % 2 == 1;
      for (std::size_t at = 0; at < values.size(); ++at)
        values[at] = static_cast<float>(values[at] * scale[at / row] + (is_bias ? shift[at] : 0));
      write(i, values);
    }
  }

  /// Calls `use` after `transform`, and then puts the weights back, bit for bit.
  void while_transformed(const std::vector<double>& scale, const std::vector<double>& shift,
                         FunctionRef<void()> use) const {
    transform(scale, shift);
    try {
      use();
    } catch (...) {
      restore();
      throw;
    }
    restore();
  }

  /// Throws unless the model's outputs for this one sample follow `transform`, as they would not
  /// through an activation or a residual connection.
  void expect_last(const Layer& model, const Tensor& sample) const {
    const std::size_t outputs = before_.back().size();
    for (const double level : {-4.0, 4.0}) {
      while_transformed(std::vector(outputs, 0.0), std::vector(outputs, level), [&] {
        for (const float output : model.forward(sample).to_vector())
          require(!(std::abs(output - level) > 1e-4), kRequirement);
      });
    }
  }

  /// As `reset_head` leaves it.
  bool is_zero() const {
    return std::ranges::all_of(before_, [](const std::vector<float>& values) {
      return std::ranges::count(values, 0.0F) == std::ssize(values);
    });
  }

  const Parameter& bias() const { return parameters_.back(); }

 private:
  static constexpr const char* kRequirement =
      "Regression: the model must end in a Linear with a bias, which takes the targets' scale";

  void write(std::size_t i, const std::vector<float>& values) const {
    parameters_[i].value().copy_from(Tensor::from(values, parameters_[i].shape()));
  }

  void restore() const {
    for (std::size_t i = 0; i < parameters_.size(); ++i) write(i, before_[i]);
  }

  Parameters parameters_;
  std::vector<std::vector<float>> before_;
};

}  // namespace vit::detail
