#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "vit/core/communicator.hpp"
#include "vit/data/loader.hpp"
#include "vit/models/vision_transformer.hpp"
#include "vit/train/batch_slices.hpp"
#include "vit/train/loss.hpp"

namespace vit {

struct Prediction {
  std::int32_t label = 0;
  std::int32_t predicted = 0;
  float confidence = 0;  ///< the probability of the predicted class
  float loss = 0;
};

/// How one class fared. A share of nothing is 0.
struct ClassScore {
  Index samples = 0;
  Index predictions = 0;
  Index correct = 0;

  double precision() const { return share(predictions); }
  double recall() const { return share(samples); }

 private:
  double share(Index of) const {
    return of == 0 ? 0 : static_cast<double>(correct) / static_cast<double>(of);
  }
};

struct Evaluation {
  double accuracy = 0;
  double loss = 0;                        ///< the mean cross-entropy, with no smoothing or weights
  std::vector<ClassScore> classes{};      ///< by label
  std::vector<Prediction> predictions{};  ///< by sample

  Index classes_present() const {
    return std::count_if(classes.begin(), classes.end(),
                         [](const ClassScore& score) { return score.samples > 0; });
  }

  /// The mean recall of the classes that have samples. A large class cannot carry it.
  double balanced_accuracy() const {
    double total = 0;
    for (const ClassScore& score : classes) total += score.recall();
    return total / static_cast<double>(classes_present());
  }

  /// The accuracy of always guessing that class.
  double largest_class_share() const {
    Index largest = 0;
    for (const ClassScore& score : classes) largest = std::max(largest, score.samples);
    return static_cast<double>(largest) / static_cast<double>(predictions.size());
  }

  /// The counts of [label][predicted class].
  std::vector<std::vector<Index>> confusion_matrix() const {
    std::vector counts(classes.size(), std::vector<Index>(classes.size()));
    for (const Prediction& sample : predictions) ++counts[sample.label][sample.predicted];
    return counts;
  }

  /// The indices of up to `count` wrong answers, the highest loss first.
  std::vector<Index> worst_mistakes(std::size_t count) const {
    std::vector<Index> wrong;
    for (Index i = 0; i < std::ssize(predictions); ++i) {
      if (predictions[i].predicted != predictions[i].label) wrong.push_back(i);
    }
    std::stable_sort(wrong.begin(), wrong.end(),
                     [&](Index a, Index b) { return predictions[a].loss > predictions[b].loss; });
    wrong.resize(std::min(count, wrong.size()));
    return wrong;
  }
};

/// The number of the model's classes. It checks that the data is not empty, that the model takes
/// its samples, and that every label is in range. `what` names the data in errors.
inline Index check_data(const Layer& model, const Dataset& data, const char* what) {
  require(data.size() > 0, what, " is empty");
  const auto* transformer = dynamic_cast<const VisionTransformer*>(&model);
  require(transformer == nullptr || transformer->config().num_classes > 0,
          "the model has no head; give it one with reset_head");
  const Index first = 0;
  const Tensor logits = model.forward(load_batch(data, {&first, 1}).images);
  require(logits.rank() == 2, "the model must give logits [batch, classes], not ", logits.shape());
  const Index classes = logits.dim(1);
  for (Index i = 0; i < data.size(); ++i) {
    const std::int32_t label = data.label(i);
    require(label >= 0 && label < classes, "sample ", i, " of ", what, " has the label ", label,
            ", which is out of range for a model of ", classes, " classes");
  }
  return classes;
}

namespace detail {

/// Each rank has filled in its piece, and gets the others'.
inline void exchange(std::span<Prediction> predictions, Communicator& ranks) {
  const Range own = ranks.piece_of(std::ssize(predictions));
  const std::vector<std::string> pieces =
      ranks.gather({reinterpret_cast<const char*>(predictions.data() + own.begin),
                    own.size() * sizeof(Prediction)});
  const std::string all = join(pieces, "");

  all.copy(reinterpret_cast<char*>(predictions.data()), all.size());
}

}  // namespace detail

/// Runs the model on every sample, with no dropout. Ranks share out the samples and each batch, and
/// all get the whole result; `expect_agreement` checks that they have the same model and data.
inline Evaluation evaluate(const Layer& model, const Dataset& data, Index batch_size = 64,
                           Communicator& ranks = Communicator::alone()) {
  expect_positive("evaluate", "batch_size", batch_size);
  const Index classes = check_data(model, data, "the test set");
  Evaluation result{.classes = std::vector<ClassScore>(classes),
                    .predictions = std::vector<Prediction>(data.size())};

  const std::vector<std::string> sizes =
      ranks.gather(text(data.size(), " samples of ", classes, " classes"));
  for (const std::string& other : sizes)
    require(other == sizes[0], "evaluate: rank 0 has ", sizes[0], ", and another has ", other);
  const Range own = ranks.piece_of(data.size());
  const int slices = batch_slices(model, ceil_div(batch_size, ranks.size()));
  const Index pass_size = ceil_div(batch_size, Index{slices} * ranks.size());
  const Epoch pass(data.size(), 0, 0, false);
  run_parts(slices, [&](int slice) {
    const Range batches = Range{0, ceil_div(own.size(), pass_size)}.piece(slice, slices);
    for (Index batch = batches.begin; batch < batches.end; ++batch) {
      const Index first = own.begin + batch * pass_size;
      const auto indices =
          std::span(pass.order).subspan(first, std::min(pass_size, own.end - first));
      const auto [images, labels] = load_batch(data, indices, pass.augmentation);
      const Tensor logits = model.forward(images);
      const auto best = argmax(logits).to_vector<std::int32_t>();
      const auto probabilities = softmax(logits).to_vector();
      const auto losses = cross_entropy(logits, labels, {.denominator = 1}).losses.to_vector();
      for (std::size_t i = 0; i < indices.size(); ++i) {
        result.predictions[indices[i]] = {labels.data<std::int32_t>()[i], best[i],
                                          probabilities[i * classes + best[i]], losses[i]};
      }
    }
  });

  detail::exchange(result.predictions, ranks);

  for (const Prediction& sample : result.predictions) {
    const int is_correct = sample.predicted == sample.label ? 1 : 0;
    ++result.classes[sample.label].samples;
    ++result.classes[sample.predicted].predictions;
    result.classes[sample.label].correct += is_correct;
    result.accuracy += is_correct;
    result.loss += sample.loss;
  }
  result.accuracy /= static_cast<double>(data.size());
  result.loss /= static_cast<double>(data.size());
  return result;
}

}  // namespace vit
