/// The ops on logits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "vit/cpu/elementwise.hpp"

namespace vit::cpu {

/// The first of the largest elements.
inline Index argmax_row(const float* x, Index count) {
  Index best = 0;
  float largest = x[0];
  for (Index i = 1; i < count; ++i) {
    best = x[i] > largest ? i : best;
    largest = std::max(largest, x[i]);
  }
  return best;
}

inline Tensor softmax(const Tensor& logits) {
  Tensor probabilities = logits.empty_like();
  const Matrix x = as_matrix(logits);
  const Matrix y = as_matrix(probabilities);
  parallel_for(count_rows(logits), 4 * kPassCost * x.row_stride, [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row)
      softmax_row(y.row(row), x.row(row), x.row_stride, kLog2E);
  });
  return probabilities;
}

inline Tensor argmax(const Tensor& logits) {
  const Matrix x = as_matrix(logits);
  Tensor best = Tensor::empty(logits.shape().without_last(), DType::i32);
  const std::span<std::int32_t> out = best.values<std::int32_t>();
  for (Index row = 0; row < std::ssize(out); ++row) {
    out[row] = static_cast<std::int32_t>(argmax_row(x.row(row), x.row_stride));
  }
  return best;
}

/// With t the smoothed, class-weighted target: loss = Σ t (lse - x), gradient = softmax · Σ t - t.
struct TargetShares {
  const float* weights;  ///< by class; may be null
  float kept;            ///< of the given target
  float even;            ///< that smoothing gives to every class
  float ignored_label;
};

/// Logits [B, classes]. The lanes run along a sample's classes.
inline CrossEntropy cross_entropy_of_rows(const Tensor& logits, const Tensor& targets,
                                          const TargetShares& shares) {
  const Index batch = logits.dim(0);
  const Index classes = logits.dim(1);
  CrossEntropy out{Tensor::empty({batch}), logits.empty_like(), Tensor::empty({batch})};
  const std::int32_t* labels =
      targets.dtype() == DType::i32 ? targets.data<std::int32_t>() : nullptr;
  const Matrix soft = labels == nullptr ? as_matrix(targets) : Matrix{};
  const float* weights = shares.weights;
  const Matrix all_logits = as_matrix(logits);
  const Matrix all_gradients = as_matrix(out.grad);
  float* losses = out.losses.data();
  float* correct = out.correct.data();

  parallel_for(batch, 8 * kPassCost * classes, [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* x = all_logits.row(row);
      float* gradient = all_gradients.row(row);
      const Index label = labels != nullptr ? labels[row] : argmax_row(soft.row(row), classes);
      if (labels != nullptr && static_cast<float>(label) == shares.ignored_label) {
        std::fill_n(gradient, classes, 0.0F);
        losses[row] = correct[row] = 0;
        continue;
      }
      const auto target = [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
        const Vec given = labels != nullptr ? one_hot(label - i) : load(soft.row(row) + i, lanes);
        const Vec weight = weights != nullptr ? load(weights + i, lanes) : first_lanes(1.0F, lanes);
        return fma(given, shares.kept, shares.even) * weight;
      };

      const Index best = argmax_row(x, classes);
      const Vec largest = x[best];
      const float total = softmax_numerators(gradient, x, classes, x[best], kLog2E);
      const Vec log_total = std::log(total);
      Vec loss = 0.0F;
      Vec mass = 0.0F;
      for_each_vec(classes, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
        const Vec t = target(i, lanes);
        // A class with a logit of -infinity and no share of the target costs nothing.
        loss += zero_where_zero(t * (largest - load(x + i, lanes) + log_total), t);
        mass += t;
      });
      const Vec factor = sum_of_lanes(mass) / total;
      for_each_vec(classes, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
        store(gradient + i, load(gradient + i, lanes) * factor - target(i, lanes), lanes);
      });
      losses[row] = sum_of_lanes(loss);
      correct[row] = best == label ? 1 : 0;
    }
  });
  return out;
}

/// Logits [B, classes, ...]. Each lane has a pixel, so few classes fill the registers too.
template <class Label>
CrossEntropy cross_entropy_of_pixels(const Tensor& logits, const Tensor& targets,
                                     const TargetShares& shares) {
  const Index classes = logits.dim(1);
  const Index pixels = targets.size() / targets.dim(0);
  CrossEntropy out{Tensor::empty(targets.shape()), logits.empty_like(),
                   Tensor::empty(targets.shape())};
  const Label* labels = targets.data<Label>();
  const float* all_logits = logits.data();
  float* all_gradients = out.grad.data();
  float* losses = out.losses.data();
  float* correct = out.correct.data();

  const auto score = [=](Index sample, Index pixel, auto lanes) VIT_INLINE_LAMBDA {
    const Index at = sample * pixels + pixel;
    const float* x = all_logits + sample * classes * pixels + pixel;
    float* gradient = all_gradients + sample * classes * pixels + pixel;
    float numbers[kLanes]{};
    for (Index lane = 0; lane < count_of(lanes); ++lane)
      numbers[lane] = static_cast<float>(labels[at + lane]);
    const Vec label = load(numbers);
    const auto unless_ignored = [&](Vec value) VIT_INLINE_LAMBDA {
      return zero_where_zero(value, label - shares.ignored_label);
    };
    const auto is_label = [&](Vec number) VIT_INLINE_LAMBDA {
      return Vec(1.0F) - zero_where_zero(1.0F, label - number);
    };
    const auto target = [&](Index c) VIT_INLINE_LAMBDA {
      const float weight = shares.weights != nullptr ? shares.weights[c] : 1;
      return fma(is_label(static_cast<float>(c)), shares.kept * weight, shares.even * weight);
    };

    Vec largest = load(x, lanes);
    for (Index c = 1; c < classes; ++c) largest = max(load(x + c * pixels, lanes), largest);
    const Vec no_class = static_cast<float>(classes);
    Vec best = no_class;
    Vec total = 0.0F;
    Vec loss = 0.0F;
    Vec mass = 0.0F;
    for (Index c = 0; c < classes; ++c) {
      const Vec gap = largest - load(x + c * pixels, lanes);
      const Vec power = exp2(gap * -kLog2E);
      const Vec t = target(c);
      store(gradient + c * pixels, power, lanes);
      best = min(best, zero_where_zero(no_class, gap) + static_cast<float>(c));
      total += power;
      loss += zero_where_zero(t * gap, t);
      mass += t;
    }
    const Vec factor = mass / total;
    for (Index c = 0; c < classes; ++c) {
      float* to = gradient + c * pixels;
      store(to, unless_ignored(load(to, lanes) * factor - target(c)), lanes);
    }
    store(losses + at, unless_ignored(fma(mass, log(total), loss)), lanes);
    store(correct + at, unless_ignored(is_label(best)), lanes);
  };

  const Index vecs = ceil_div(pixels, kLanes);  // of a sample
  parallel_for(logits.dim(0) * vecs, 4 * kPassCost * classes * kLanes, [&](Range part) {
    for (Index vec = part.begin; vec < part.end; ++vec) {
      const Index pixel = vec % vecs * kLanes;
      pixel + kLanes <= pixels ? score(vec / vecs, pixel, AllLanes{})
                               : score(vec / vecs, pixel, pixels - pixel);
    }
  });
  return out;
}

inline CrossEntropy cross_entropy(const Tensor& logits, const ClassTargets& targets,
                                  const Tensor& class_weights, float smoothing, float denominator) {
  const TargetShares shares{data_or_null(class_weights), (1 - smoothing) / denominator,
                            smoothing / static_cast<float>(logits.dim(1)) / denominator,
                            targets.ignored_label()};
  if (logits.rank() == 2) return cross_entropy_of_rows(logits, targets.values, shares);
  return targets.values.dtype() == DType::i32
             ? cross_entropy_of_pixels<std::int32_t>(logits, targets.values, shares)
             : cross_entropy_of_pixels<float>(logits, targets.values, shares);
}

inline void add_cross_entropy_ops(Backend& ops) {
  ops.softmax = softmax;
  ops.argmax = argmax;
  ops.cross_entropy = cross_entropy;
}

}  // namespace vit::cpu
