#pragma once

#include <span>
#include <vector>

#include "vit/core/scoped_value.hpp"
#include "vit/data/loader.hpp"
#include "vit/train/batch_slices.hpp"
#include "vit/train/recipe.hpp"
#include "vit/train/recorded_step.hpp"
#include "vit/train/update_samples.hpp"

namespace vit {

/// Sums over the samples of an epoch so far.
struct Totals {
  double loss = 0;
  double correct = 0;
};

/// One update of a model: load, forward, backward, clip, step. Threads take slices of the batch
/// where that pays, and their gradients are added in a fixed order. A GPU replays a graph.
/// The labels must have been checked.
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
    // The weights have moved into the flat buffers, and nothing else fits their old blocks.
    if (model.device().is_host()) model.device().release_cached_memory();
    for (int slice = 0; slice < slices_; ++slice) lanes_.emplace_back(model.device());
    if (!recipe.class_weights.empty())
      class_weights_ = Tensor::from(recipe.class_weights).to(model.device());
    if (!model.device().is_host() && model.keeps_samples_apart()) recorded_.emplace(model.device());
  }

  /// `update` is the number of updates before this one, which decides the dropout masks.
  void run(const UpdateSamples& samples, Index update) {
    if (!share_out_the_loss(samples.indices())) return;
    const Index count = std::ssize(samples.indices());
    const RandomKey dropout = key_for(RandomUse::dropout, recipe_.seed)[update];
    optimizer_.prepare_step();
    if (recorded_ && count == recipe_.samples_an_update()) {
      recorded_->run(samples.load({0, count}), dropout,
                     [&](const Batch& batch, const RandomKey* key) {
                       learn(count, {.key = dropout, .key_on_device = key},
                             [&](Range part) { return batch.slice(part.begin, part.end); });
                     });
      return;
    }
    forget_graph();
    learn(count, {.key = dropout}, [&](Range part) { return samples.load(part); });
  }

  /// Frees a GPU's recorded step. Call it before anything else changes the model or needs the
  /// memory.
  void forget_graph() {
    if (recorded_) recorded_->forget();
  }

  /// Why a GPU runs the step launch by launch after all, if it does.
  std::string graph_obstacle() const { return recorded_ ? recorded_->obstacle() : ""; }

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

    void add(const CrossEntropy& result, Index samples_in_the_update) const {
      totals.backend().accumulate_sum(loss, result.losses,
                                      static_cast<float>(samples_in_the_update));
      totals.backend().accumulate_sum(correct, result.correct, 1);
    }

    Tensor totals;
    Tensor loss = totals.slice(0, 1);
    Tensor correct = totals.slice(1, 2);
  };

  /// Sends the class weights to the device, scaled so that they average 1 over these samples.
  /// False if they are all 0, and there is nothing to learn.
  bool share_out_the_loss(std::span<const Index> indices) const {
    if (!class_weights_.defined()) return true;
    std::vector<float> weights = recipe_.class_weights;
    double total = 0;
    for (const Index index : indices) total += weights.at(data_.label(index));
    if (total == 0) return false;
    for (float& weight : weights)
      weight = static_cast<float>(weight * static_cast<double>(indices.size()) / total);
    class_weights_.copy_from(Tensor::from(weights));
    return true;
  }

  /// The device's work for one update. `load` gives a part of its samples.
  void learn(Index samples, const TapeOptions& tape_options, FunctionRef<Batch(Range)> load) {
    const FlatParameters& flat = optimizer_.flat();
    const Backend& ops = model_.device().backend();
    run_parts(slices_, [&](int slice) {
      const ScopedValue<std::optional<std::size_t>> own_gradients(detail::gradient_lane, slice);
      const Lane& lane = lanes_[slice];
      flat.gradients(slice).zero();
      if (slice > 0) lane.totals.zero();
      const Range own = Range{0, samples}.piece(slice, slices_);
      TapeOptions options = tape_options;
      for (Index first = own.begin; first < own.end; first += samples_a_pass_) {
        const auto [images, labels] = load({first, std::min(first + samples_a_pass_, own.end)});
        options.first_sample = first;
        Tape tape(options);
        const Tensor logits = model_.forward(images, tape);
        require(logits.rank() == 2 && logits.dim(0) == labels.dim(0), "the model gives logits ",
                logits.shape(), " for a batch of ", labels.dim(0));
        const CrossEntropy result = ops.cross_entropy(
            logits, labels.to(model_.device()), class_weights_,
            static_cast<float>(recipe_.label_smoothing), static_cast<float>(samples));
        model_.backward(result.grad, tape);
        lane.add(result, samples);
      }
    });

    for (int slice = 1; slice < slices_; ++slice) {
      ops.accumulate(flat.gradients(), flat.gradients(slice));
      ops.accumulate(lanes_[0].totals, lanes_[slice].totals);
    }
    // A loss that is not finite stays in the total, and so blocks every later update too.
    optimizer_.apply_step({.clip_norm = recipe_.clip_norm, .guard = lanes_[0].loss});
  }

  Layer& model_;
  Optimizer& optimizer_;
  const Recipe& recipe_;
  const Dataset& data_;
  int slices_;
  Index samples_a_pass_;
  std::vector<Lane> lanes_;
  Tensor class_weights_;
  std::optional<RecordedStep> recorded_;
};

}  // namespace vit
