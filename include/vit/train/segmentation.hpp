#pragma once

#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "vit/report/iou.hpp"
#include "vit/train/task.hpp"

namespace vit {

/// Semantic segmentation: logits [B, classes, H, W], and targets [H, W] that hold class numbers.
/// The loss is the mean cross-entropy of all the update's pixels that are not ignored, with the
/// recipe's label smoothing and class weights. The best epoch has the highest mIoU.
class Segmentation final : public Task {
 public:
  explicit Segmentation(MaskClasses classes) : classes_(std::move(classes)) {
    require(classes_.size() > 1, "Segmentation: it needs two classes or more, not ",
            classes_.size(), "; the background counts as one");
  }

  std::string name() const override {
    return classes_.ignore_index ? text("segmentation, ignoring ", *classes_.ignore_index)
                                 : "segmentation";
  }

  bool replayable() const override { return true; }

  TaskLoss loss(const Tensor& logits, const Tensor& masks, Index batch_size) const override {
    require(update_weights_.defined(), "Segmentation: loss needs prepare and weigh_targets first");
    expect_to_fit(logits, masks);
    const CrossEntropy result = logits.backend().cross_entropy(
        logits, {masks, classes_.ignore_index}, update_weights_,
        static_cast<float>(recipe_.label_smoothing), static_cast<float>(batch_size));
    return {result.losses, result.grad};
  }

  /// Scales the class weights so that these samples' pixels weigh 1 a sample. Each part of the
  /// update then divides by the same number, however many of its own pixels are ignored.
  bool weigh_targets(const Dataset& data, std::span<const Index> samples,
                     RandomKey augmentation) override {
    const double total = weight_of_masks(data, samples, augmentation, recipe_.class_weights);
    if (total == 0) return false;
    std::vector<float> weights = recipe_.class_weights;
    weights.resize(classes_.size(), 1);
    for (float& weight : weights)
      weight = static_cast<float>(weight * static_cast<double>(samples.size()) / total);
    update_weights_.copy_from(Tensor::from(weights));
    return true;
  }

  void check(const Layer& model, const Dataset& data, const char* what) const override {
    require(data.size() > 0, what, " is empty");
    require(data.target_shape().has_value(), what, " has labels, and segmentation needs masks");
    const Index first = 0;
    const auto [images, masks] = load_batch(data, {&first, 1});
    expect_to_fit(model.forward(images), masks);
    require(weight_of_all_masks(data, {}) > 0, "every pixel of ", what, " is ignored");
  }

  void prepare(Layer& model, const Recipe& recipe, const Dataset& train) override {
    require(!recipe.mix.active(), "Trainer: mix is for classification");
    expect_class_weights("Trainer", recipe.class_weights, classes_.size());
    require(recipe.class_weights.empty() || weight_of_all_masks(train, recipe.class_weights) > 0,
            "Trainer: the class weights give every training pixel a weight of 0");
    recipe_ = recipe;
    update_weights_ = Tensor::zeros({classes_.size()}, DType::f32, model.device());
    if (ImageModel* whole = model.image_model()) label(*whole);
  }

  /// Gives a model the names of the classes, and makes its `predict` give the logits as they are.
  void label(ImageModel& model) const {
    model.set_labels(classes_.names);
    model.set_problem_type(ProblemType::regression);
  }

  /// The loss has no smoothing or weights, and `classes` count pixels.
  Evaluation evaluate(const Layer& model, const Dataset& data,
                      const EvaluationOptions& options) const override {
    // For each batch, a record of each class. The first also has the batch's summed loss.
    struct Record {
      ClassScore count;
      double loss;
    };
    const auto score = [&](const Tensor& logits, const Tensor& masks) {
      expect_to_fit(logits, masks);
      const Tensor labels = as_labels(masks);
      const Tensor predicted = predicted_labels(logits);
      IouScores scores(classes_);
      scores.add(labels.values<std::int32_t>(), predicted.values<std::int32_t>());
      std::vector<Record> records;
      for (const ClassScore& count : scores.counts()) records.push_back({count, 0});
      const LossOptions sum{.denominator = 1, .ignore_index = classes_.ignore_index};
      for (const float loss : cross_entropy(logits, labels, sum).losses.to_vector())
        records[0].loss += loss;
      return records;
    };

    Evaluation result{.classes = std::vector<ClassScore>(classes_.size())};
    Index next = 0;
    for (const auto& [count, loss] : score_batches<Record>(model, data, options, score)) {
      ClassScore& total = result.classes[next++ % classes_.size()];
      total.samples += count.samples;
      total.predictions += count.predictions;
      total.correct += count.correct;
      result.loss += loss;
    }
    const IouScores scores(classes_, result.classes);
    result.loss /= static_cast<double>(std::max<Index>(scores.pixels(), 1));
    result.metrics = {{"mIoU", scores.mean_iou()}, {"pixel_accuracy", scores.pixel_accuracy()}};
    return result;
  }

  double merit(const Metrics& validation) const override {
    return EpochMetrics::find(validation, "mIoU").value_or(0);
  }

  std::string describe(const Evaluation& evaluation) const override {
    return text(IouScores(classes_, evaluation.classes));
  }

  std::string report(const Report& report) const override {
    if (report.evaluation == nullptr) return "";
    return "<h2>Classes</h2><pre>" + html::escape(describe(*report.evaluation)) + "</pre>\n";
  }

 private:
  void expect_to_fit(const Tensor& logits, const Tensor& masks) const {
    require(logits.rank() > 2 && logits.dim(1) == classes_.size() &&
                labels_shape(logits.shape()) == masks.shape() && logits.dtype() == DType::f32,
            "the model gives ", logits.dtype(), " logits ", logits.shape(), " for masks ",
            masks.shape(), " of ", classes_.size(),
            " classes; segmentation needs fp32 [batch, classes, height, width]");
  }

  Tensor as_labels(const Tensor& masks) const {
    classes_.count("a mask", masks.values());  // so that each float is a number that fits
    Tensor labels = Tensor::empty(masks.shape(), DType::i32);
    std::ranges::transform(masks.values(), labels.data<std::int32_t>(),
                           [](float label) { return static_cast<std::int32_t>(label); });
    return labels;
  }

  /// It also checks their class numbers, which the op does not.
  double weight_of_masks(const Dataset& data, std::span<const Index> samples,
                         RandomKey augmentation, std::span<const float> class_weights) const {
    const Shape shape = data.target_shape().value_or(Shape{});
    std::vector<double> weights(samples.size());
    parallel_each(std::ssize(samples), [&](Index i) {
      const Tensor mask = Tensor::empty(shape);
      Random random(augmentation[samples[i]]);
      data.read_target(samples[i], random, mask.values());
      const std::string who = "the mask of " + data.name(samples[i]);
      weights[i] = total_weight(classes_.count(who, mask.values()), class_weights);
    });
    return std::accumulate(weights.begin(), weights.end(), 0.0);
  }

  double weight_of_all_masks(const Dataset& data, std::span<const float> class_weights) const {
    return weight_of_masks(data, Epoch(data.size(), 0, 0, false).order, {}, class_weights);
  }

  MaskClasses classes_;
  Recipe recipe_;
  Tensor update_weights_;  // by class, on the model's device
};

}  // namespace vit
