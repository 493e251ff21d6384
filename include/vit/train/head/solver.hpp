#pragma once

#include "vit/nn/linear.hpp"
#include "vit/train/head/head_loss.hpp"

namespace vit::detail {

/// Fits a linear head to embeddings. A `penalty` weighs half the squared weights, in
/// `HeadCoordinates`, against the sum of the losses, so it carries over from a fold to the whole.
class HeadSolver {
 public:
  /// The task has been prepared.
  HeadSolver(Linear& head, Task& task, const Dataset& data, const HeadOptions& options)
      : head_(head),
        samples_(data.size()),
        has_labels_(!data.target_shape()),
        options_(options),
        folds_(make_folds(data, options.seed)),
        coordinates_(task, begin(task, data), head.out_features(), head.device()),
        loss_(task, data, folds_, head.out_features(), head.device(), options) {}

  /// Writes the result to the head.
  HeadFit solve() {
    constexpr double kUsualPenalty = 1;
    const double l2_a_penalty = coordinates_.variance() / static_cast<double>(samples_);
    Choice choice{options_.l2 ? *options_.l2 / l2_a_penalty : kUsualPenalty, origin()};
    const int folds = options_.l2 ? 0 : folds_.held_out;
    const Index held_out = loss_.samples([&](int fold) { return fold < folds; });
    if (folds > 0) choice = cross_validate();

    const LbfgsResult result =
        fit(choice.point, choice.penalty, kNoFold, {.tolerance = 1e-6, .most_iterations = 2000});
    const HeadTensors solved = coordinates_.head_at(scaled(choice.point, choice.scale));
    head_.weight().value().copy_from(solved.weight);
    head_.bias().value().copy_from(solved.bias);
    return {.l2 = choice.penalty * l2_a_penalty,
            .scale = choice.scale,
            .folds = folds,
            .held_out = held_out,
            .held_out_loss = choice.loss / static_cast<double>(std::max<Index>(held_out, 1)),
            .iterations = result.iterations,
            .converged = result.converged};
  }

 private:
  using Point = std::vector<float>;
  static constexpr int kNoFold = -1;

  struct Choice {
    double penalty = 0;
    Point point{};     // near the solution
    double scale = 1;  // of the solution's weights
    double loss = 0;   // summed over the held-out samples

    /// Without a price, the scale would grow for ever where no sample is misclassified.
    double cost() const { return loss + std::log(scale) / 2; }
  };

  /// The whole set is one update for the task. Returns some of its samples.
  static Batch begin(Task& task, const Dataset& data) {
    const Epoch shuffled(data.size(), 0, 0, true);
    require(task.begin_update(data, shuffled.order), "fit_head: the task skips all the samples");
    return load_batch(data, shuffled.batch(0, 1024));
  }

  Point origin() const { return Point(coordinates_.weights() + coordinates_.outputs()); }

  Point scaled(Point point, double scale) const {
    for (Index i = 0; i < coordinates_.weights(); ++i) point[i] *= static_cast<float>(scale);
    return point;
  }

  /// The sum over the held-out folds, each with the head that was fitted without it.
  double held_out_loss(const std::vector<Point>& points, double scale) const {
    double total = 0;
    for (int fold = 0; fold < folds_.held_out; ++fold) {
      const auto is_this = [&](int other) { return other == fold; };
      total += loss_(coordinates_.head_at(scaled(points[fold], scale)), is_this, nullptr) *
               static_cast<double>(loss_.samples(is_this));
    }
    return total;
  }

  /// Weakens the penalty step by step, with each fit starting from the last, until the held-out
  /// loss has passed its minimum.
  Choice cross_validate() const {
    constexpr double kStepsADecade = 2;
    constexpr int kWeakest = -4;  // in those steps
    const double strongest = 10 * static_cast<double>(samples_);

    std::vector<Point> points(folds_.held_out, origin());
    Choice best;
    double lowest = HUGE_VAL;
    int misses = 0;
    for (auto step = static_cast<int>(std::ceil(kStepsADecade * std::log10(strongest)));
         step >= kWeakest && misses < 2; --step) {
      Choice choice{std::pow(10, step / kStepsADecade), origin()};
      for (int fold = 0; fold < folds_.held_out; ++fold) {
        fit(points[fold], choice.penalty, fold, {.tolerance = 1e-3, .most_iterations = 200});
        add_scaled(choice.point, points[fold], 1.0 / folds_.held_out);
      }
      choice.loss = held_out_loss(points, 1);
      misses = choice.loss < lowest ? 0 : misses + 1;
      lowest = std::min(lowest, choice.loss);
      if (has_labels_) calibrate(choice, points);
      if (best.point.empty() || choice.cost() < best.cost()) best = std::move(choice);
    }
    return best;
  }

  /// Temperature scaling. A strong penalty often ranks the classes best, but with so little
  /// confidence that the loss alone would reject it.
  void calibrate(Choice& choice, const std::vector<Point>& points) const {
    for (const double factor : {2.0, std::sqrt(2.0), std::pow(2.0, 0.25)}) {
      for (const double change : {factor, 1 / factor}) {
        while (choice.scale * change > 0.99) {
          const double scale = choice.scale * change;
          const Choice next{.scale = scale, .loss = held_out_loss(points, scale)};
          if (!(next.cost() < choice.cost())) break;
          choice.scale = next.scale;
          choice.loss = next.loss;
        }
      }
    }
  }

  LbfgsResult fit(Point& point, double penalty, int without_fold, LbfgsOptions options) const {
    const auto includes = [&](int fold) { return fold != without_fold; };
    const double decay = penalty / static_cast<double>(loss_.samples(includes));
    const auto objective = [&](std::span<const float> at, std::span<float> gradient) {
      HeadTensors gradients;
      const double loss = loss_(coordinates_.head_at(at), includes, &gradients);
      coordinates_.pull_back(gradients, gradient);
      const std::span<const float> weights = at.first(coordinates_.weights());
      add_scaled(gradient.first(weights.size()), weights, decay);
      return loss + decay / 2 * inner_product(weights, weights);
    };
    options.first_step = 1 / (decay + std::sqrt(coordinates_.width()));
    const LbfgsResult result = minimize(point, objective, options);
    require(std::isfinite(result.value), "fit_head: the loss is not finite; check the targets");
    return result;
  }

  Linear& head_;
  Index samples_;
  bool has_labels_;
  const HeadOptions& options_;
  Folds folds_;
  HeadCoordinates coordinates_;
  HeadLoss loss_;
};

}  // namespace vit::detail
