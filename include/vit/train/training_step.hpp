#pragma once

#include <span>
#include <vector>

#include "vit/core/scoped_value.hpp"
#include "vit/data/loader.hpp"
#include "vit/train/batch_slices.hpp"
#include "vit/train/loss.hpp"
#include "vit/train/recipe.hpp"

namespace vit {

/// Sums over the samples of an epoch so far.
struct Totals {
  double loss = 0;
  double correct = 0;
};

/// One update of a model: load, forward, backward, clip, step. Threads take slices of the batch
/// where that pays, and their gradients are added in a fixed order.
class TrainingStep {
 public:
  TrainingStep(Layer& model, Optimizer& optimizer, const Recipe& recipe, const Dataset& data)
      : model_(model),
        optimizer_(optimizer),
        recipe_(recipe),
        data_(data),
        slices_(batch_slices(model, recipe.batch_size)),
        samples_a_pass_(samples_a_pass(model, data, recipe.batch_size, slices_)) {
    optimizer.flat().set_lanes(slices_);
    for (int slice = 0; slice < slices_; ++slice) lanes_.emplace_back(model.device());
  }

  /// `update` is the number of updates before this one, which decides the dropout masks.
  void run(std::span<const Index> indices, RandomKey augmentation, Index update) {
    const FlatParameters& flat = optimizer_.flat();
    const LossOptions loss{recipe_.label_smoothing, recipe_.class_weights, total_weight(indices)};
    if (loss.denominator == 0) return;  // only classes of weight 0: there is nothing to learn
    const RandomKey dropout = key_for(RandomUse::dropout, recipe_.seed)[update];
    const Range all{0, std::ssize(indices)};

    run_parts(slices_, [&](int slice) {
      const ScopedValue<std::optional<std::size_t>> own_gradients(detail::gradient_lane, slice);
      const Lane& lane = lanes_[slice];
      flat.gradients(slice).zero();
      if (slice > 0) lane.totals.zero();
      const Range own = all.piece(slice, slices_);
      for (Index first = own.begin; first < own.end; first += samples_a_pass_) {
        const Index count = std::min(samples_a_pass_, own.end - first);
        const auto [images, labels] =
            load_batch(data_, indices.subspan(first, count), augmentation);
        Tape tape({.key = dropout, .first_sample = first});
        const Loss result = cross_entropy(model_.forward(images, tape), labels, loss);
        model_.backward(result.grad, tape);
        lane.add(result, all.size());
      }
    });

    const Backend& ops = model_.device().backend();
    for (int slice = 1; slice < slices_; ++slice) {
      ops.accumulate(flat.gradients(), flat.gradients(slice));
      ops.accumulate(lanes_[0].totals, lanes_[slice].totals);
    }
    // A loss that is not finite stays in the total, and so blocks every later update too.
    optimizer_.step({.clip_norm = recipe_.clip_norm, .guard = lanes_[0].loss});
  }

  /// The sums since the last reset. It waits for the device.
  Totals totals() const {
    const std::vector<float> sums = lanes_[0].totals.to_vector();
    return {sums[0], sums[1]};
  }

  void reset_totals(const Totals& to) {
    lanes_[0].totals.copy_from(
        Tensor::from({static_cast<float>(to.loss), static_cast<float>(to.correct)}));
  }

 private:
  struct Lane {
    explicit Lane(Device device) : totals(Tensor::zeros({2}, DType::f32, device)) {}

    void add(const Loss& result, Index samples_in_the_update) const {
      totals.backend().accumulate_sum(loss, result.losses,
                                      static_cast<float>(samples_in_the_update));
      totals.backend().accumulate_sum(correct, result.correct, 1);
    }

    Tensor totals;
    Tensor loss = totals.slice(0, 1);
    Tensor correct = totals.slice(1, 2);
  };

  double total_weight(std::span<const Index> indices) const {
    if (recipe_.class_weights.empty()) return static_cast<double>(indices.size());
    double total = 0;
    for (const Index index : indices) total += recipe_.class_weights.at(data_.label(index));
    return total;
  }

  Layer& model_;
  Optimizer& optimizer_;
  const Recipe& recipe_;
  const Dataset& data_;
  int slices_;
  Index samples_a_pass_;
  std::vector<Lane> lanes_;
};

}  // namespace vit
