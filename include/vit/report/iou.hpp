/// From dense logits to masks, and from masks to intersection over union.
#pragma once

#include <iomanip>
#include <string>
#include <vector>

#include "vit/core/format.hpp"
#include "vit/data/masked_images.hpp"
#include "vit/report/metrics.hpp"

namespace vit {

/// Each pixel's top class, on the host: logits [B, classes, ...] give int32 [B, ...].
inline Tensor predicted_labels(const Tensor& logits) {
  expect_logits("predicted_labels", logits);
  require(logits.rank() >= 2, "predicted_labels: the logits ", logits.shape(), " have no classes");
  const Tensor scores = logits.to(Device::cpu());
  Tensor labels = Tensor::zeros(labels_shape(logits.shape()), DType::i32);
  const Index classes = logits.dim(1);
  const Index pixels = labels.size() / logits.dim(0);
  for (Index sample = 0; sample < logits.dim(0); ++sample) {
    const float* x = scores.data() + sample * classes * pixels;
    std::int32_t* best = labels.data<std::int32_t>() + sample * pixels;
    std::vector<float> largest(x, x + pixels);
    for (std::int32_t c = 1; c < classes; ++c) {
      x += pixels;
      for (Index i = 0; i < pixels; ++i) {
        best[i] = std::max(best[i], x[i] > largest[i] ? c : 0);
        largest[i] = std::max(largest[i], x[i]);
      }
    }
  }
  return labels;
}

/// The same for one image's logits [1, classes, H, W].
inline Image predicted_mask(const Tensor& logits) {
  require(logits.rank() == 4 && logits.dim(0) == 1 && logits.dim(1) <= 256,
          "predicted_mask: expected logits [1, up to 256 classes, height, width], not ",
          logits.shape());
  Image mask({logits.dim(2), logits.dim(3)}, PixelFormat::grey);
  const Tensor labels = predicted_labels(logits);
  std::ranges::transform(labels.values<std::int32_t>(), mask.bytes().begin(),
                         [](std::int32_t label) { return static_cast<std::uint8_t>(label); });
  return mask;
}

/// Counts pixels over a whole data set, as Pascal VOC and Cityscapes are scored.
class IouScores {
 public:
  /// `counts` are those of an `Evaluation`, or none to start from zero.
  explicit IouScores(MaskClasses classes, std::vector<ClassScore> counts = {})
      : classes_(std::move(classes)), counts_(std::move(counts)) {
    counts_.resize(classes_.size());
  }

  void add(const Image& mask, const Image& predicted) {
    require(mask.size() == predicted.size() && mask.channels() == 1 && predicted.channels() == 1,
            "IouScores: the two masks must be grey, and of one size");
    add(mask.bytes(), predicted.bytes());
  }

  template <class Label>
  void add(std::span<Label> labels, std::span<Label> predicted) {
    require(labels.size() == predicted.size(), "IouScores: ", predicted.size(), " predictions for ",
            labels.size(), " labels");
    classes_.count("IouScores", labels);  // these two check what they get
    count_labels("IouScores: a prediction", predicted, classes_.size(), {});
    for (std::size_t i = 0; i < labels.size(); ++i) {
      if (labels[i] == classes_.ignore_index) continue;
      ++counts_[labels[i]].samples;
      ++counts_[predicted[i]].predictions;
      counts_[labels[i]].correct += labels[i] == predicted[i] ? 1 : 0;
    }
  }

  /// By class. A sample is a pixel.
  const std::vector<ClassScore>& counts() const { return counts_; }

  /// Nothing for a class that is in no mask and no prediction.
  std::optional<double> iou(Index label) const {
    const ClassScore& count = counts_[checked_index("IouScores: class", label, classes_.size())];
    const Index either = count.samples + count.predictions - count.correct;
    return either == 0 ? std::nullopt : std::optional(share(count.correct, either));
  }

  /// Of the classes that have an IoU.
  double mean_iou() const {
    double total = 0;
    int known = 0;
    for (Index label = 0; label < classes_.size(); ++label) {
      total += iou(label).value_or(0);
      known += iou(label) ? 1 : 0;
    }
    return total / std::max(known, 1);
  }

  double pixel_accuracy() const { return share(sum(&ClassScore::correct), pixels()); }
  Index pixels() const { return sum(&ClassScore::samples); }

  /// The two means, and a line for each class.
  friend std::ostream& operator<<(std::ostream& out, const IouScores& scores) {
    out << "mIoU " << percent(scores.mean_iou()) << ", pixel accuracy "
        << percent(scores.pixel_accuracy()) << "\n     IoU  pixels  class\n";
    for (Index label = 0; label < scores.classes_.size(); ++label) {
      const std::optional<double> iou = scores.iou(label);
      out << std::setw(8) << (iou ? percent(*iou, 1) : "-") << std::setw(8)
          << percent(share(scores.counts_[label].samples, scores.pixels()), 1) << "  "
          << printable(scores.classes_.names[label]) << '\n';
    }
    return out;
  }

 private:
  static double share(Index part, Index whole) {
    return whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
  }

  Index sum(Index ClassScore::*field) const {
    Index total = 0;
    for (const ClassScore& count : counts_) total += count.*field;
    return total;
  }

  MaskClasses classes_;
  std::vector<ClassScore> counts_;
};

}  // namespace vit
