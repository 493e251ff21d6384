#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "vit/core/communicator.hpp"
#include "vit/data/dataset.hpp"
#include "vit/nn/layer.hpp"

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

/// Runs the model on every sample, with no dropout. Ranks share out the samples and each batch, and
/// all get the whole result; `expect_agreement` checks that they have the same model and data.
VIT_API Evaluation evaluate(const Layer& model, const Dataset& data, Index batch_size = 64,
                            Communicator& ranks = Communicator::alone());

}  // namespace vit

#ifndef VIT_COMPILED
#include "vit/train/evaluate.impl.hpp"
#endif
