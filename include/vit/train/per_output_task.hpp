#pragma once

#include "vit/report/output_scores.hpp"
#include "vit/train/task.hpp"

namespace vit {

/// What `MultiLabel` and `Regression` share: outputs [B, K] with a target each, and a loss that is
/// the mean over them. It is small enough to take on the host.
class PerOutputTask : public Task {
 public:
  /// It needs no model and changes nothing, so any number of threads may call it on bare logits.
  VIT_API TaskLoss loss(const Tensor& outputs, const Tensor& targets, Index batch_size) const final;

  VIT_API void check(const Layer& model, const Dataset& data, const char* what) const override;

 protected:
  struct Term {
    double loss;
    double derivative;  ///< by the output
  };

  virtual Term term(Index column, double output, double target) const = 0;

  /// Throws unless `accepts` every target.
  VIT_API static void expect_targets(const Dataset& data, const char* what, bool (*accepts)(float),
                                     const char* expected);

  /// The loss, and every sample's outputs as the model gives them. All ranks get them all.
  VIT_API Evaluation collect(const Layer& model, const Dataset& data,
                             const EvaluationOptions& options) const;
};

#ifdef VIT_DEFINE_TRAIN

VIT_API TaskLoss PerOutputTask::loss(const Tensor& outputs, const Tensor& targets,
                                     Index batch_size) const {
  require(outputs.rank() == 2 && outputs.shape() == targets.shape(), "the model gives outputs ",
          outputs.shape(), " for targets ", targets.shape());
  const Index width = outputs.dim(1);
  const auto divisor = static_cast<double>(batch_size * width);
  const std::vector<float> wanted = targets.to_vector();
  std::vector<float> grad = outputs.to_vector();
  std::vector<float> losses(outputs.dim(0));
  for (Index row = 0; row < std::ssize(losses); ++row) {
    double sum = 0;
    for (Index column = 0, i = row * width; column < width; ++column, ++i) {
      const Term one = term(column, grad[i], wanted[i]);
      sum += one.loss;
      grad[i] = static_cast<float>(one.derivative / divisor);
    }
    losses[row] = static_cast<float>(sum / divisor);
  }
  return {Tensor::from(losses), Tensor::from(grad, outputs.shape())};
}

VIT_API void PerOutputTask::check(const Layer& model, const Dataset& data, const char* what) const {
  require(data.size() > 0, what, " is empty");
  const Shape target = data.target_shape().value_or(Shape{});
  require(target.rank() == 1, what, " must have a row of targets for each sample");
  const ImageModel* whole = model.as_image_model();
  require(whole == nullptr || whole->has_head(),
          "the model has no head; give it one with reset_head");
  const Index first = 0;
  const Shape outputs = model.forward(load_batch(data, {&first, 1}).images).shape();
  require(outputs == target.stacked(1), "the model gives outputs ", outputs, " for a sample of ",
          what, ", which has ", target[0], " targets");

  // An output that both know must be in one place, or it would be scored as another.
  if (whole == nullptr || whole->labels() == numbered_labels(target[0])) return;
  const std::vector<std::string> names = data.class_names();
  const std::vector<std::string>& labels = whole->labels();
  const std::set<std::string> known(labels.begin(), labels.end());
  for (std::size_t k = 0; k < std::min(names.size(), labels.size()); ++k) {
    require(names[k] == labels[k] || !known.contains(names[k]), '"', names[k], "\" is target ", k,
            " of ", what,
            ", but another output of the model; LabelledImages::relabelled matches them by name");
  }
}

VIT_API void PerOutputTask::expect_targets(const Dataset& data, const char* what,
                                           bool (*accepts)(float), const char* expected) {
  const Tensor targets = all_targets(data);
  const std::span<float> values = targets.values();
  const auto bad = std::ranges::find_if_not(values, accepts);
  if (bad == values.end()) return;
  fail(data.name((bad - values.begin()) / targets.dim(1)), " of ", what, " has the target ", *bad,
       ", which is not ", expected);
}

VIT_API Evaluation PerOutputTask::collect(const Layer& model, const Dataset& data,
                                          const EvaluationOptions& options) const {
  using Pair = std::array<float, 2>;
  const std::vector<Pair> pairs =
      score_batches<Pair>(model, data, options, [](const Tensor& outputs, const Tensor& targets) {
        const std::vector<float> values = outputs.to_vector();
        std::vector<Pair> batch(values.size());
        for (std::size_t i = 0; i < batch.size(); ++i) batch[i] = {values[i], targets.data()[i]};
        return batch;
      });

  const Index width = std::ssize(pairs) / data.size();
  std::vector<std::string> names = data.class_names();
  if (const ImageModel* whole = model.as_image_model(); whole && std::ssize(names) != width)
    names = whole->labels();
  if (std::ssize(names) != width) names = numbered_labels(width);
  Evaluation result;
  for (std::string& name : names) result.outputs.push_back({std::move(name)});
  for (Index i = 0; i < std::ssize(pairs); ++i) {
    const auto [output, target] = pairs[i];
    result.outputs[i % width].predicted.push_back(output);
    result.outputs[i % width].actual.push_back(target);
    result.loss += term(i % width, output, target).loss / static_cast<double>(pairs.size());
  }
  return result;
}

#endif

}  // namespace vit
