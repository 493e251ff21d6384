#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "vit/core/tensor.hpp"
#include "vit/image/preprocessing.hpp"

namespace vit {

/// Samples of one shape, each with a label or a target. Many threads may read at once.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual Index size() const = 0;
  virtual Shape sample_shape() const = 0;
  virtual std::int32_t label(Index /*index*/) const { fail("Dataset: this one has no labels"); }

  /// Writes one sample. Any augmentation must draw from `random` alone, so that runs repeat.
  virtual void read(Index index, Random& random, std::span<float> sample) const = 0;

  /// If there is one, batches hold float targets of this shape in place of labels.
  virtual std::optional<Shape> target_shape() const { return std::nullopt; }

  /// `random` gives the same draws as it gave `read`, so that a mask can follow its image.
  virtual void read_target(Index /*index*/, Random& /*random*/, std::span<float> /*target*/) const {
    fail("Dataset: this one has no targets");
  }

  /// Stands for what a sample is made from. Without it, a run that saves a checkpoint first reads
  /// every sample, to notice on resuming if one has changed.
  virtual std::optional<std::uint64_t> content_hash(Index /*index*/) const { return std::nullopt; }

  /// What turns an image into one of these samples, augmentation aside, or nothing if a
  /// `Preprocessing` cannot. `model` is the model's own, and stays where the data does not say.
  virtual std::optional<Preprocessing> preprocessing(
      const std::optional<Preprocessing>& model) const {
    return model;
  }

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

/// The targets of all samples, [N, ...], with no need to read the samples themselves.
inline Tensor all_targets(const Dataset& data) {
  const std::optional<Shape> shape = data.target_shape();
  if (!shape) fail("Dataset: this one has no targets");
  Tensor targets = Tensor::empty(shape->stacked(data.size()));
  const std::span<float> values = targets.values();
  for (Index i = 0; i < data.size(); ++i) {
    Random random(RandomKey{}[i]);
    data.read_target(i, random, values.subspan(i * shape->elements(), shape->elements()));
  }
  return targets;
}

/// Samples [N, ...] that are already in memory, with labels [N] or float targets [N, ...].
class TensorDataset : public Dataset {
 public:
  TensorDataset(const Tensor& samples, const std::vector<std::int32_t>& labels)
      : TensorDataset(Tensor::from(labels), samples, "labels") {}

  template <std::same_as<Tensor> Targets>  // so that a list in braces stays labels
  TensorDataset(const Tensor& samples, const Targets& targets)
      : TensorDataset(targets, samples, "targets") {}

  Index size() const override { return samples_.dim(0); }
  Shape sample_shape() const override { return shape_of_a_row(samples_); }
  std::optional<Shape> target_shape() const override {
    return targets_.dtype() == DType::i32 ? std::nullopt : std::optional(shape_of_a_row(targets_));
  }

  std::int32_t label(Index index) const override {
    return targets_.data<std::int32_t>()[checked(index)];
  }
  void read(Index index, Random& /*random*/, std::span<float> sample) const override {
    copy_row(samples_, index, sample);
  }
  void read_target(Index index, Random& /*random*/, std::span<float> target) const override {
    copy_row(targets_, index, target);
  }

 private:
  TensorDataset(const Tensor& targets, const Tensor& samples, const char* what)
      : samples_(samples.to(Device::cpu())), targets_(targets.to(Device::cpu())) {
    require(samples.rank() > 1 && samples.dim(0) == targets.dim(0),
            "TensorDataset: ", targets.dim(0), ' ', what, " do not match samples of the shape ",
            samples.shape());
    require(targets.dtype() == DType::f32 || (targets.dtype() == DType::i32 && targets.rank() == 1),
            "TensorDataset: targets must be fp32, not ", targets.dtype(), ' ', targets.shape());
  }

  static Shape shape_of_a_row(const Tensor& all) {
    return Shape({all.shape().begin() + 1, all.shape().end()});
  }
  void copy_row(const Tensor& all, Index index, std::span<float> row) const {
    std::copy_n(all.data() + checked(index) * std::ssize(row), row.size(), row.begin());
  }

  Tensor samples_;
  Tensor targets_;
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

  std::optional<Shape> target_shape() const override { return whole_.target_shape(); }
  void read_target(Index index, Random& random, std::span<float> target) const override {
    whole_.read_target(range_.begin + checked(index), random, target);
  }
  std::optional<std::uint64_t> content_hash(Index index) const override {
    return whole_.content_hash(range_.begin + checked(index));
  }
  std::optional<Preprocessing> preprocessing(
      const std::optional<Preprocessing>& model) const override {
    return whole_.preprocessing(model);
  }

 private:
  const Dataset& whole_;
  Range range_;
};

}  // namespace vit
