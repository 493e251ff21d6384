/// The ops on logits, which are fp32. A warp takes a row, and a thread a pixel.
#pragma once

#include "kernels/vector.cuh"
#include "kernels/warp.cuh"
#include "vit/core/backend.hpp"

namespace vit::cuda {

VIT_DEVICE float max_of_row(const float* x, int count) {
  float largest = -kInfinity;
  for (int i = lane_index(); i < count; i += kWarp) largest = fmaxf(largest, x[i]);
  return max_of_lanes(largest);
}

/// The first of the largest elements. Floats hold the indices of up to 2^24 classes exactly.
VIT_DEVICE int argmax_of_row(const float* x, int count) {
  const float largest = max_of_row(x, count);
  int first = count - 1;
  for (int i = lane_index(); i < count; i += kWarp)
    first = x[i] == largest && i < first ? i : first;
  return min_of_lanes(first);
}

VIT_DEVICE float sum_of_exponentials(const float* x, int count, float shift) {
  float total = 0;
  for (int i = lane_index(); i < count; i += kWarp) total += expf(x[i] - shift);
  return sum_of_lanes(total);
}

/// `y` may be `x`.
VIT_DEVICE void softmax_of_row(float* y, const float* x, int count) {
  const float largest = max_of_row(x, count);
  const float total = sum_of_exponentials(x, count, largest);
  for (int i = lane_index(); i < count; i += kWarp) y[i] = expf(x[i] - largest) / total;
}

struct Softmax {
  float* y;
  const float* x;
  int classes;

  VIT_DEVICE void operator()(Index row) const {
    softmax_of_row(y + row * classes, x + row * classes, classes);
  }
};

inline Tensor softmax(const Tensor& x) {
  Tensor y = x.empty_like();
  for_each<kWarp>(x.size() / x.dim(-1),
                  Softmax{elements(y), elements(x), static_cast<int>(x.dim(-1))});
  return y;
}

struct Argmax {
  std::int32_t* best;
  const float* x;
  int classes;

  VIT_DEVICE void operator()(Index row) const {
    const int index = argmax_of_row(x + row * classes, classes);
    if (lane_index() == 0) best[row] = index;
  }
};

inline Tensor argmax(const Tensor& x) {
  Tensor best = Tensor::empty(x.shape().without_last(), DType::i32, x.device());
  for_each<kWarp>(best.size(),
                  Argmax{elements<std::int32_t>(best), elements(x), static_cast<int>(x.dim(-1))});
  return best;
}

/// With t the smoothed, class-weighted target: loss = Σ t (lse - x), gradient = softmax · Σ t - t.
struct CrossEntropyArguments {
  float* losses;
  float* gradients;
  float* correct;
  const float* logits;
  const std::int32_t* labels;  // null if the targets are floats
  const float* floats;         // a row's probabilities, or a pixel's label
  const float* weights;        // may be null
  int classes;
  float kept_share;
  float even_share;
  float ignored_label;

  VIT_DEVICE float target(int i, float given) const {
    return (given * kept_share + even_share) * (weights != nullptr ? weights[i] : 1);
  }
};

/// Logits [B, classes].
struct RowCrossEntropy : CrossEntropyArguments {
  VIT_DEVICE void operator()(Index row) const {
    const Index start = row * classes;
    const float* x = logits + start;
    const int label = labels != nullptr ? labels[row] : argmax_of_row(floats + start, classes);
    const bool ignored = labels != nullptr && static_cast<float>(label) == ignored_label;
    const auto target_of = [&](int i) {
      return target(i, labels != nullptr ? static_cast<float>(i == label) : floats[start + i]);
    };

    const int best = argmax_of_row(x, classes);
    const float largest = x[best];
    const float total = sum_of_exponentials(x, classes, largest);
    float loss = 0;
    float mass = 0;
    for (int i = lane_index(); i < classes; i += kWarp) {
      const float t = target_of(i);
      if (t != 0) loss += t * (largest - x[i] + logf(total));  // a masked class costs nothing
      mass += t;
    }
    loss = sum_of_lanes(loss);
    const float factor = sum_of_lanes(mass) / total;
    for (int i = lane_index(); i < classes; i += kWarp)
      gradients[start + i] = ignored ? 0 : expf(x[i] - largest) * factor - target_of(i);
    if (lane_index() != 0) return;
    losses[row] = ignored ? 0 : loss;
    correct[row] = static_cast<float>(!ignored && best == label);
  }
};

/// Logits [B, classes, pixels], so that a warp reads neighbouring floats of each class.
struct PixelCrossEntropy : CrossEntropyArguments {
  Index pixels;

  VIT_DEVICE void operator()(Index at) const {
    const Index start = at / pixels * classes * pixels + at % pixels;
    const float label = labels != nullptr ? static_cast<float>(labels[at]) : floats[at];
    const bool ignored = label == ignored_label;
    const auto x = [&](int i) { return logits[start + i * pixels]; };
    const auto target_of = [&](int i) { return target(i, static_cast<float>(i) == label ? 1 : 0); };

    int best = 0;
    float largest = x(0);
    for (int i = 1; i < classes; ++i) {
      best = x(i) > largest ? i : best;
      largest = fmaxf(largest, x(i));
    }
    float total = 0;
    float loss = 0;
    float mass = 0;
    for (int i = 0; i < classes; ++i) {
      const float t = target_of(i);
      total += expf(x(i) - largest);
      if (t != 0) loss += t * (largest - x(i));
      mass += t;
    }
    const float factor = mass / total;
    for (int i = 0; i < classes; ++i)
      gradients[start + i * pixels] = ignored ? 0 : expf(x(i) - largest) * factor - target_of(i);
    losses[at] = ignored ? 0 : loss + mass * logf(total);
    correct[at] = static_cast<float>(!ignored && static_cast<float>(best) == label);
  }
};

inline CrossEntropy cross_entropy(const Tensor& logits, const ClassTargets& targets,
                                  const Tensor& class_weights, float smoothing, float denominator) {
  const bool are_integers = targets.values.dtype() == DType::i32;
  const bool is_dense = logits.rank() > 2;
  const Index batch = logits.dim(0);
  const auto classes = static_cast<int>(logits.dim(1));
  const Shape each = is_dense ? targets.values.shape() : Shape{batch};
  CrossEntropy out{logits.empty_like(each), logits.empty_like(), logits.empty_like(each)};
  const CrossEntropyArguments arguments{
      elements(out.losses),
      elements(out.grad),
      elements(out.correct),
      elements(logits),
      are_integers ? elements<std::int32_t>(targets.values) : nullptr,
      are_integers ? nullptr : elements(targets.values),
      elements(class_weights),
      classes,
      (1 - smoothing) / denominator,
      smoothing / classes / denominator,
      targets.ignored_label()};
  if (is_dense) {
    for_each(each.elements(), PixelCrossEntropy{arguments, each.elements() / batch});
  } else {
    for_each<kWarp>(batch, RowCrossEntropy{arguments});
  }
  return out;
}

inline void add_cross_entropy_ops(Backend& ops) {
  ops.softmax = softmax;
  ops.argmax = argmax;
  ops.cross_entropy = cross_entropy;
}

}  // namespace vit::cuda
