#pragma once

#include <set>

#include "vit/data/loader.hpp"
#include "vit/models/vision_transformer.hpp"
#include "vit/train/batch_slices.hpp"
#include "vit/train/evaluate.hpp"
#include "vit/train/loss.hpp"

namespace vit {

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

/// A class that both know must have one label, or its samples would be scored as another's.
inline void expect_same_classes(const Dataset& test, const std::vector<std::string>& known,
                                const char* whose) {
  const std::set<std::string> all(known.begin(), known.end());
  const std::vector<std::string> names = test.class_names();
  for (std::size_t label = 0; label < names.size(); ++label) {
    require(!all.contains(names[label]) || (label < known.size() && known[label] == names[label]),
            "the class \"", names[label], "\" has the label ", label,
            " in the test set, and another in ", whose,
            "; LabelledImages::relabelled matches classes by name");
  }
}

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

VIT_API Evaluation evaluate(const Layer& model, const Dataset& data, Index batch_size,
                            Communicator& ranks) {
  expect_positive("evaluate", "batch_size", batch_size);
  const Index classes = check_data(model, data, "the test set");
  const auto* transformer = dynamic_cast<const VisionTransformer*>(&model);
  if (transformer != nullptr) {
    // Labels that were never set say nothing about the order of the folders 0, 1, 10, 11, 2...
    const bool unset = transformer->labels() == numbered_labels(static_cast<int>(classes));
    if (!unset || std::ssize(data.class_names()) != classes)
      detail::expect_same_classes(data, transformer->labels(), "the model");
  }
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
