#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "vit/core/shape.hpp"

namespace vit {

/// A task's figures, by name.
using Metrics = std::map<std::string, double>;

/// The training figures are averages over the epoch, as the model changed.
struct EpochMetrics {
  int epoch = 0;  ///< from 1
  double train_loss = 0;
  std::optional<double> test_loss{};
  double seconds = 0;  ///< of training and batching; not of the test pass or the checkpoint
  Metrics train{};
  Metrics test{};

  // Classification's entries in those two, as fractions.
  double train_accuracy = find(train, "accuracy").value_or(0);
  std::optional<double> test_accuracy = find(test, "accuracy");
  std::optional<double> test_balanced_accuracy = find(test, "balanced_accuracy");

  static std::optional<double> find(const Metrics& metrics, const std::string& name) {
    return metrics.contains(name) ? std::optional(metrics.at(name)) : std::nullopt;
  }
};

using History = std::vector<EpochMetrics>;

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

/// One of a model's outputs, by sample: a tag's logits beside its 0s and 1s, or a regression's
/// values in the data's units.
struct OutputValues {
  std::string name{};
  std::vector<float> predicted{};
  std::vector<float> actual{};
};

/// A model's scores on a data set.
struct Evaluation {
  double loss = 0;  ///< the mean; in classification, with no smoothing or weights
  Metrics metrics{};

  // Classification's, as are the functions below.
  double accuracy = 0;
  std::vector<ClassScore> classes{};      ///< by label
  std::vector<Prediction> predictions{};  ///< by sample

  std::vector<OutputValues> outputs{};  ///< of `MultiLabel` and `Regression`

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

}  // namespace vit
