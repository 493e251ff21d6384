#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "vit/core/tensor.hpp"

namespace vit {

/// Labelled samples of one shape. Many threads may read at once.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual Index size() const = 0;
  virtual Shape sample_shape() const = 0;
  virtual std::int32_t label(Index index) const = 0;

  /// Writes one sample. Any augmentation must draw from `random` alone, so that runs repeat.
  virtual void read(Index index, Random& random, std::span<float> sample) const = 0;

  /// A hint that `read(index)` comes soon.
  virtual void prefetch(Index /*index*/) const {}

  /// True if reading is slow, as from a disk. Batches are then read ahead, on other threads.
  virtual bool streams() const { return false; }

  /// What a report calls a sample.
  virtual std::string name(Index index) const { return text("sample ", index); }

  /// By label. If there are none, classes go by their numbers.
  virtual std::vector<std::string> class_names() const { return {}; }

 protected:
  Index checked(Index index) const { return checked_index("Dataset: sample", index, size()); }
};

/// Samples [N, ...] and labels [N] that are already in memory.
class TensorDataset : public Dataset {
 public:
  TensorDataset(const Tensor& samples, std::vector<std::int32_t> labels)
      : samples_(samples.to(Device::cpu())), labels_(std::move(labels)) {
    require(samples.rank() > 1 && samples.dim(0) == std::ssize(labels_),
            "TensorDataset: ", labels_.size(), " labels do not match samples of the shape ",
            samples.shape());
  }

  Index size() const override { return std::ssize(labels_); }
  Shape sample_shape() const override {
    return Shape({samples_.shape().begin() + 1, samples_.shape().end()});
  }
  std::int32_t label(Index index) const override { return labels_[checked(index)]; }

  void read(Index index, Random& /*random*/, std::span<float> sample) const override {
    std::copy_n(samples_.data() + checked(index) * std::ssize(sample), sample.size(),
                sample.begin());
  }

 private:
  Tensor samples_;
  std::vector<std::int32_t> labels_;
};

/// A range of another data set, which must outlive it: a validation split, for one.
class Subset : public Dataset {
 public:
  Subset(const Dataset& whole, Index begin, Index end) : whole_(whole), range_{begin, end} {
    require(begin >= 0 && begin <= end && end <= whole.size(), "Subset: ", begin, " to ", end,
            " is not within ", whole.size(), " samples");
  }
  Subset(const Dataset&&, Index, Index) = delete;

  Index size() const override { return range_.size(); }
  Shape sample_shape() const override { return whole_.sample_shape(); }
  std::int32_t label(Index index) const override {
    return whole_.label(range_.begin + checked(index));
  }
  void prefetch(Index index) const override { whole_.prefetch(range_.begin + index); }
  bool streams() const override { return whole_.streams(); }
  std::string name(Index index) const override {
    return whole_.name(range_.begin + checked(index));
  }
  std::vector<std::string> class_names() const override { return whole_.class_names(); }

  void read(Index index, Random& random, std::span<float> sample) const override {
    whole_.read(range_.begin + checked(index), random, sample);
  }

 private:
  const Dataset& whole_;
  Range range_;
};

}  // namespace vit
