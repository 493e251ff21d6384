#pragma once

#include <algorithm>
#include <cmath>

#include "vit/data/batch.hpp"

namespace vit {

/// Mixup and CutMix, as in torchvision: one draw for the whole batch, and each sample is mixed with
/// the one before it. With both, a batch gets either.
struct Mix {
  double mixup = 0;   ///< the alpha of the Beta distribution of a sample's share; 0 for none
  double cutmix = 0;  ///< the same, for a box that is pasted in

  bool active() const { return mixup > 0 || cutmix > 0; }
  bool operator==(const Mix&) const = default;

  const Mix& checked() const {
    require_between("Mix: mixup", mixup, 0, 1e6);
    require_between("Mix: cutmix", cutmix, 0, 1e6);
    return *this;
  }

  /// From images [B, C, H, W] and labels [B] to new images and probabilities [B, classes].
  Batch operator()(const Batch& batch, Index classes, RandomKey key) const {
    checked();
    const Shape& shape = batch.images.shape();
    require(shape.rank() >= 3 || cutmix == 0, "Mix: CutMix needs images, not samples ", shape);
    require(batch.labels.shape() == Shape{shape[0]}, "Mix: images ", shape,
            " need a label each, not ", batch.labels.shape());
    const Index count = shape[0];
    const Index elements = shape.with(0, 1).elements();
    Random random(key);
    const bool cuts = cutmix > 0 && (mixup == 0 || random.below(2) == 0);
    auto own = static_cast<float>(active() ? beta(cuts ? cutmix : mixup, random) : 1);

    Range rows;
    Range columns;
    if (cuts) {
      rows = cut(shape[-2], own, random);
      columns = cut(shape[-1], own, random);
      own = 1 - static_cast<float>(rows.size() * columns.size()) /
                    static_cast<float>(shape[-2] * shape[-1]);
    }

    Batch mixed{batch.images.empty_like(), Tensor::zeros({count, classes})};
    parallel_for(count, 8 * elements, [&](Range samples) {
      for (Index i = samples.begin; i < samples.end; ++i) {
        const Index before = (i + count - 1) % count;
        const auto* labels = batch.labels.data<std::int32_t>();
        float* target = mixed.labels.data() + i * classes;
        target[checked_index("Mix: label", labels[i], classes)] += own;
        target[checked_index("Mix: label", labels[before], classes)] += 1 - own;

        const float* first = batch.images.data() + i * elements;
        const float* second = batch.images.data() + before * elements;
        float* out = mixed.images.data() + i * elements;
        if (!cuts) {
          std::transform(first, first + elements, second, out,
                         [own](float a, float b) { return own * a + (1 - own) * b; });
          continue;
        }
        std::copy_n(first, elements, out);
        for (Index plane = 0; plane < elements; plane += shape[-2] * shape[-1]) {
          for (Index y = rows.begin; y < rows.end; ++y) {
            const Index at = plane + y * shape[-1] + columns.begin;
            std::copy_n(second + at, columns.size(), out + at);
          }
        }
      }
    });
    return mixed;
  }

 private:
  /// The box along one axis: about a random centre, and cut off at the edges.
  static Range cut(Index size, float own, Random& random) {
    const Index centre = random.below(size);
    const auto half = static_cast<Index>(0.5F * std::sqrt(1 - own) * static_cast<float>(size));
    return {std::max<Index>(centre - half, 0), std::min(centre + half, size)};
  }

  /// The logarithm of a Gamma(shape) draw, by Marsaglia and Tsang. The draw itself can underflow.
  static double log_gamma(double shape, Random& random) {
    const double boost = std::log(1.0 - random.uniform()) / shape;  // down from shape + 1
    const double d = shape + 1 - 1.0 / 3;
    while (true) {
      const double x = random.normal();
      const double v = std::pow(1 + x / std::sqrt(9 * d), 3);
      if (v > 0 && std::log(1.0 - random.uniform()) < x * x / 2 + d - d * v + d * std::log(v))
        return std::log(d * v) + boost;
    }
  }

  static double beta(double alpha, Random& random) {
    require_between("Mix: alpha", alpha, 1e-6, 1e6);
    const double first = log_gamma(alpha, random);
    return 1 / (1 + std::exp(log_gamma(alpha, random) - first));
  }
};

}  // namespace vit
