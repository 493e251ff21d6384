#pragma once

#include <span>
#include <vector>

#include "vit/core/scoped_value.hpp"
#include "vit/data/loader.hpp"
#include "vit/train/batch_slices.hpp"
#include "vit/train/gradient_sum.hpp"
#include "vit/train/recipe.hpp"
#include "vit/train/recorded_step.hpp"
#include "vit/train/update_samples.hpp"

namespace vit {

/// Sums over the samples of an epoch so far.
struct Totals {
  double loss = 0;
  double correct = 0;
};

/// One update of a model: load, forward, backward, clip, step. Each rank takes a slice of the
/// batch, and so do its threads where that pays. A GPU replays a graph. The labels must have been
/// checked.
class TrainingStep {
 public:
  TrainingStep(Layer& model, Optimizer& optimizer, const Recipe& recipe, const Dataset& data,
               Communicator& ranks = Communicator::alone())
      : model_(model),
        optimizer_(optimizer),
        recipe_(recipe),
        data_(data),
        batch_size_(ceil_div(recipe.batch_size, ranks.size())),
        slices_(batch_slices(model, batch_size_)),
        samples_a_pass_(samples_a_pass(model, data, batch_size_, slices_)),
        totals_(model.device()),
        gradient_sum_(optimizer.flat(), slices_, ranks.summation_on(model.device())) {
    optimizer.flat().set_lanes(slices_);
    // The weights have moved into the flat buffers, and nothing else fits their old blocks.
    if (model.device().is_host()) model.device().release_cached_memory();
    for (int slice = 0; slice < slices_; ++slice) lanes_.emplace_back(model.device());
    if (!recipe.class_weights.empty())
      class_weights_ = Tensor::from(recipe.class_weights).to(model.device());
    if (!model.device().is_host() && model.keeps_samples_apart() &&
        recipe.samples_an_update() >= ranks.size())
      recorded_.emplace(model.device(), ranks);
  }

  /// `update` is the number of updates before this one, which decides the dropout masks.
  void run(const UpdateSamples& samples, Index update) {
    if (!upload_class_weights(samples.indices())) return;
    const Index count = std::ssize(samples.indices());
    const RandomKey dropout = key_for(RandomUse::dropout, recipe_.seed)[update];
    optimizer_.prepare_step();
    if (recorded_ && count == recipe_.samples_an_update()) {
      const Index first = samples.own().begin;
      recorded_->run(
          samples.load(samples.own()), dropout, [&](const Batch& batch, const RandomKey* key) {
            learn(samples, {.key = dropout, .key_on_device = key},
                  [&](Range part) { return batch.slice(part.begin - first, part.end - first); });
          });
      return;
    }
    forget_graph();
    learn(samples, {.key = dropout}, [&](Range part) { return samples.load(part); });
  }

  /// Frees a GPU's recorded step. Call it before anything else changes the model or needs the
  /// memory.
  void forget_graph() {
    if (recorded_) recorded_->forget();
  }

  /// Why a GPU runs the step launch by launch after all, if it does.
  std::string graph_obstacle() const { return recorded_ ? recorded_->obstacle() : ""; }

  /// The sums over all ranks since the last reset. It waits for the device.
  Totals totals() const {
    const std::vector<float> sums = totals_.both.to_vector();
    return {sums[0], sums[1]};
  }

  void reset_totals(const Totals& to) {
    totals_.both.copy_from(
        Tensor::from({static_cast<float>(to.loss), static_cast<float>(to.correct)}));
  }

 private:
  /// `Totals` on the device.
  struct Sums {
    explicit Sums(Device device) : both(Tensor::zeros({2}, DType::f32, device)) {}

    void add(const CrossEntropy& result, Index samples_in_the_update) const {
      both.backend().accumulate_sum(loss, result.losses, static_cast<float>(samples_in_the_update));
      both.backend().accumulate_sum(correct, result.correct, 1);
    }

    Tensor both;
    Tensor loss = both.slice(0, 1);
    Tensor correct = both.slice(1, 2);
  };

  /// Sends the class weights to the device, scaled so that they average 1 over these samples.
  /// False if they are all 0, and there is nothing to learn.
  bool upload_class_weights(std::span<const Index> indices) const {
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
  void learn(const UpdateSamples& samples, const TapeOptions& tape_options,
             FunctionRef<Batch(Range)> load) {
    const FlatParameters& flat = optimizer_.flat();
    const Backend& ops = model_.device().backend();
    const Index count = std::ssize(samples.indices());
    gradient_sum_.begin();
    run_parts(slices_, [&](int slice) {
      const ScopedValue<std::optional<std::size_t>> own_gradients(detail::gradient_lane, slice);
      flat.gradients(slice).zero();
      lanes_[slice].both.zero();
      const Range own = samples.own().piece(slice, slices_);
      TapeOptions options = tape_options;
      for (Index first = own.begin; first < own.end; first += samples_a_pass_) {
        const Index end = std::min(first + samples_a_pass_, own.end);
        const auto [images, labels] = load({first, end});
        options.first_sample = first;
        Tape tape(options);
        if (end == own.end)
          tape.watch(model_, [this](const Layer& part) { gradient_sum_.finished(part); });
        const Tensor logits = model_.forward(images, tape);
        require(logits.rank() == 2 && logits.dim(0) == labels.dim(0), "the model gives logits ",
                logits.shape(), " for a batch of ", labels.dim(0));
        const CrossEntropy result = ops.cross_entropy(
            logits, labels.to(model_.device()), class_weights_,
            static_cast<float>(recipe_.label_smoothing), static_cast<float>(count));
        model_.backward(result.grad, tape);
        lanes_[slice].add(result, count);
      }
    });

    for (int slice = 1; slice < slices_; ++slice)
      ops.accumulate(lanes_[0].both, lanes_[slice].both);
    gradient_sum_.finish(lanes_[0].both);
    ops.accumulate(totals_.both, lanes_[0].both);
    // A loss that is not finite stays in the total, and so blocks every later update too.
    optimizer_.apply_step({.clip_norm = recipe_.clip_norm, .guard = totals_.loss});
  }

  Layer& model_;
  Optimizer& optimizer_;
  const Recipe& recipe_;
  const Dataset& data_;
  Index batch_size_;  // of one rank
  int slices_;
  Index samples_a_pass_;
  Sums totals_;
  GradientSum gradient_sum_;
  std::vector<Sums> lanes_;  // of this update
  Tensor class_weights_;
  std::optional<RecordedStep> recorded_;
};

}  // namespace vit
