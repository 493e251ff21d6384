#pragma once

#include <cmath>
#include <vector>

#include "vit/optim/lbfgs.hpp"
#include "vit/train/task.hpp"

namespace vit::detail {

/// A linear head's tensors on the host, or their gradients.
struct HeadTensors {
  Tensor weight;  ///< [K, D]
  Tensor bias;    ///< [K]
};

/// The coordinates in which a head is solved for: K · D weights, then K biases. In them the inputs
/// have a mean of 0 and an average variance of 1, and float targets have a curvature of 1, so that
/// the solver needs few iterations and one range of penalties suits all units.
class HeadCoordinates {
 public:
  /// From some samples [B, D] with their targets, on the host. The task's loss runs on `device`.
  HeadCoordinates(const Task& task, const Batch& some, Index outputs, Device device)
      : mean_(some.images.dim(1)), gains_(outputs, 1) {
    const Index count = some.images.dim(0);
    const std::span<const float> x = some.images.values();
    for (Index i = 0; i < count; ++i)
      add_scaled(mean_, x.subspan(i * width(), width()), 1 / static_cast<double>(count));
    double squares = 0;
    for (std::size_t i = 0; i < x.size(); ++i) squares += std::pow(x[i] - mean_[i % width()], 2);
    // Inputs that differ by rounding alone are not magnified.
    const double rounding = 1e-8 * inner_product(mean_, mean_) / static_cast<double>(width());
    variance_ = std::max(squares / static_cast<double>(x.size()), rounding);
    if (variance_ == 0) variance_ = 1;
    if (some.labels.dtype() == DType::f32) measure_gains(task, some.labels.to(device));
  }

  Index width() const { return std::ssize(mean_); }
  Index outputs() const { return std::ssize(gains_); }
  Index weights() const { return outputs() * width(); }
  double variance() const { return variance_; }

  HeadTensors head_at(std::span<const float> point) const {
    HeadTensors head{Tensor::zeros({outputs(), width()}), Tensor::empty({outputs()})};
    for (Index k = 0; k < outputs(); ++k) {
      const std::span<float> row = row_of(head.weight.values(), k);
      add_scaled(row, row_of(point, k), gains_[k] / std::sqrt(variance_));
      head.bias.data()[k] =
          static_cast<float>(gains_[k] * point[weights() + k] - inner_product(row, mean_));
    }
    return head;
  }

  /// The chain rule through `head_at`.
  void pull_back(const HeadTensors& of_head, std::span<float> gradient) const {
    std::ranges::fill(gradient, 0.0F);
    for (Index k = 0; k < outputs(); ++k) {
      const double of_bias = of_head.bias.data()[k];
      const double factor = gains_[k] / std::sqrt(variance_);
      add_scaled(row_of(gradient, k), row_of(of_head.weight.values(), k), factor);
      add_scaled(row_of(gradient, k), mean_, -factor * of_bias);
      gradient[weights() + k] = static_cast<float>(gains_[k] * of_bias);
    }
  }

 private:
  template <class T>
  std::span<T> row_of(std::span<T> matrix, Index k) const {
    return matrix.subspan(k * width(), width());
  }

  /// Each output's curvature, from how its gradient changes between outputs of 1 and -1. The signs
  /// are random, so that the other outputs' effects cancel.
  void measure_gains(const Task& task, const Tensor& targets) {
    const Index count = targets.dim(0);
    Random random(RandomKey{});
    std::vector<float> signs(count * outputs());
    for (float& sign : signs) sign = random.below(2) == 0 ? 1 : -1;
    const Tensor probe = Tensor::from(signs, {count, outputs()}).to(targets.device());
    const std::vector<float> up = task.loss(probe, targets, count).grad.to_vector();
    const std::vector<float> down =
        task.loss(probe.backend().scale(probe, -1), targets, count).grad.to_vector();
    std::vector<double> curvatures(outputs());
    for (std::size_t i = 0; i < signs.size(); ++i)
      curvatures[i % outputs()] += signs[i] * (up[i] - down[i]) / 2;
    for (Index k = 0; k < outputs(); ++k) {
      if (curvatures[k] > 0) gains_[k] = 1 / std::sqrt(curvatures[k]);
    }
  }

  std::vector<float> mean_;    // [D]
  double variance_ = 1;        // averaged over the inputs
  std::vector<double> gains_;  // [K]
};

}  // namespace vit::detail
