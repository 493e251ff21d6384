#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "vit/core/backend.hpp"
#include "vit/nn/checks.hpp"

namespace vit {

inline void expect_logits(const char* who, const Tensor& logits) {
  expect_floats(who, logits);
  require(logits.dtype() == DType::f32, who, ": expected fp32, not ", logits.dtype());
}

/// Probabilities, over the last dimension.
inline Tensor softmax(const Tensor& logits) {
  expect_logits("softmax", logits);
  return logits.backend().softmax(logits);
}

/// The index of the largest element of the last dimension, as int32.
inline Tensor argmax(const Tensor& logits) {
  expect_logits("argmax", logits);
  return logits.backend().argmax(logits);
}

struct LossOptions {
  double label_smoothing = 0;
  std::vector<float> class_weights{};
  /// What the summed loss is divided by. Give the whole batch's when this is a slice of it.
  /// The default is PyTorch's: the number of labels that count, or the sum of their class weights.
  std::optional<double> denominator{};
  /// A label that does not count: it has no loss, no gradient and no part in the denominator.
  std::optional<std::int32_t> ignore_index{};
};

/// A batch's loss. Its tensors stay on the logits' device until they are read.
struct Loss : CrossEntropy {
  /// The loss, as one element.
  Tensor value() const { return total(losses); }
  float item() const { return value().item(); }
  Index count_correct() const { return std::lround(total(correct).item()); }

 private:
  static Tensor total(const Tensor& parts) {
    Tensor sum = Tensor::zeros({}, DType::f32, parts.device());
    parts.backend().accumulate_sum(sum, parts, 1);
    return sum;
  }
};

inline void expect_class_weights(const char* who, std::span<const float> weights, Index classes) {
  require(weights.empty() || std::ssize(weights) == classes, who, ": ", weights.size(),
          " class weights for ", classes, " classes");
  for (const float weight : weights) {
    require(weight >= 0 && std::isfinite(weight), who, ": a class weight is ", weight);
  }
}

/// How many labels each class has, the ignored ones aside. Any other label is an error.
template <class Label>
std::vector<Index> count_labels(std::string_view who, std::span<Label> labels, Index classes,
                                std::optional<std::int32_t> ignore_index) {
  std::vector<Index> counts(classes);
  // Masks have long runs of one label, and each is checked once.
  for (auto run = labels.begin(); run != labels.end();) {
    const double label = *run;
    const auto end =
        std::find_if(run + 1, labels.end(), [&](Label other) { return other != *run; });
    if (label != ignore_index) {
      require(label >= 0 && label < static_cast<double>(classes), who, ": label ", +*run,
              " is out of range for ", classes, " classes",
              ignore_index ? ", and is not the ignored index" : ", and no index is ignored");
      require(label == std::floor(label), who, ": label ", label, " is not a whole number");
      counts[static_cast<Index>(label)] += end - run;
    }
    run = end;
  }
  return counts;
}

/// What cross-entropy's mean divides by, from `count_labels`. With no weights, each weighs 1.
inline double total_weight(std::span<const Index> counts, std::span<const float> class_weights) {
  double total = 0;
  for (std::size_t c = 0; c < counts.size(); ++c)
    total += static_cast<double>(counts[c]) * (class_weights.empty() ? 1 : class_weights[c]);
  return total;
}

/// The shape of the labels for logits [B, classes, ...]: theirs, without the classes.
inline Shape labels_shape(const Shape& logits) {
  return Shape(std::span(logits.begin() + 2, logits.end())).stacked(logits[0]);
}

/// Softmax cross-entropy, as PyTorch defines it, and its gradient. Logits [B, classes] take int32
/// labels [B] on the host, or probabilities [B, classes]. Dense logits such as [B, classes, H, W]
/// take labels [B, H, W]. If every label is ignored the loss is 0, where PyTorch's is NaN.
inline Loss cross_entropy(const Tensor& logits, const Tensor& targets,
                          const LossOptions& options = {}) {
  expect_logits("cross_entropy", logits);
  require(logits.rank() >= 2, "cross_entropy: expected logits [batch, classes], not ",
          logits.shape());
  const Index classes = logits.dim(1);
  const bool are_labels = targets.dtype() == DType::i32;
  const bool is_dense = logits.rank() > 2;
  require(are_labels ? targets.shape() == labels_shape(logits.shape())
                     : targets.shape() == logits.shape() && !is_dense,
          "cross_entropy: logits ", logits.shape(), " need int32 labels ",
          labels_shape(logits.shape()), is_dense ? "" : " or probabilities of their own shape",
          ", not ", targets.dtype(), ' ', targets.shape());
  require(are_labels || !options.ignore_index,
          "cross_entropy: ignore_index is for labels, not probabilities");
  require(options.label_smoothing >= 0 && options.label_smoothing <= 1,
          "cross_entropy: label_smoothing must be between 0 and 1, not ", options.label_smoothing);
  const std::vector<float>& weights = options.class_weights;
  expect_class_weights("cross_entropy", weights, classes);

  double denominator = options.denominator.value_or(logits.dim(0));
  if (are_labels) {
    const std::vector<Index> counts = count_labels("cross_entropy", targets.values<std::int32_t>(),
                                                   classes, options.ignore_index);
    denominator = options.denominator.value_or(total_weight(counts, weights));
    if (total_weight(counts, {}) == 0) denominator = 1;  // there is nothing to divide
  }
  require(denominator > 0,
          "cross_entropy: the denominator, by default the labels' total class weight, is ",
          denominator);

  const Device device = logits.device();
  return {logits.backend().cross_entropy(
      logits, {targets.to(device), options.ignore_index},
      weights.empty() ? Tensor{} : Tensor::from(weights).to(device),
      static_cast<float>(options.label_smoothing), static_cast<float>(denominator))};
}

inline Loss cross_entropy(const Tensor& logits, const std::vector<std::int32_t>& labels,
                          const LossOptions& options = {}) {
  return cross_entropy(logits, Tensor::from(labels), options);
}

}  // namespace vit
