#pragma once

#include <cstring>

#include "vit/train/head/coordinates.hpp"
#include "vit/train/head/folds.hpp"
#include "vit/train/head/options.hpp"

namespace vit::detail {

/// A task's mean loss for a linear head, over some folds of a set of embeddings. Each rank has its
/// share of every fold, and all get the same results.
class HeadLoss {
 public:
  using Includes = FunctionRef<bool(int fold)>;

  /// Keeps as many embeddings on the device as the options' memory allows.
  HeadLoss(const Task& task, const Dataset& data, const Folds& folds, Index outputs, Device device,
           const HeadOptions& options)
      : task_(task), data_(data), folds_(folds), device_(device), options_(options) {
    const Index floats_a_sample = data.sample_shape().elements() + outputs;
    const Index rows =
        std::max<Index>((device.is_host() ? 1 << 19 : 1 << 23) / floats_a_sample, 256);
    std::size_t bytes = 0;
    for (int fold = 0; fold < std::ssize(folds.samples); ++fold) {
      const std::span<const Index> samples = folds.samples[fold];
      const Range own = options.ranks->piece_of(std::ssize(samples));
      for (Index first = own.begin; first < own.end; first += rows) {
        Block block{fold, samples.subspan(first, std::min(rows, own.end - first))};
        const Shape target = data.target_shape().value_or(Shape{1});
        bytes += block.samples.size() * sizeof(float) *
                 (data.sample_shape().elements() + target.elements());
        if (bytes <= options.memory_bytes) block.kept = load(block);
        blocks_.push_back(block);
      }
    }
  }

  Index samples(Includes includes) const {
    Index count = 0;
    for (int fold = 0; fold < std::ssize(folds_.samples); ++fold)
      count += includes(fold) ? std::ssize(folds_.samples[fold]) : 0;
    return count;
  }

  /// Sets `gradients` too, unless it is null.
  double operator()(const HeadTensors& head, Includes includes, HeadTensors* gradients) const {
    stop_if_asked(options_.stop, *options_.ranks);
    const Backend& ops = device_.backend();
    const Tensor weight = head.weight.to(device_);
    const Tensor bias = head.bias.to(device_);
    const LinearGradients to{Tensor::zeros(weight.shape(), DType::f32, device_),
                             Tensor::zeros(bias.shape(), DType::f32, device_),
                             {.wanted = false}};
    const Index count = samples(includes);
    double total = 0;
    for (const Block& block : blocks_) {
      if (!includes(block.fold)) continue;
      const auto [x, targets] = block.kept.images.defined() ? block.kept : load(block);
      const TaskLoss loss = task_.loss(ops.linear(x, weight, bias), targets, count);
      if (gradients != nullptr) ops.linear_backward(loss.grad.to(device_), x, weight, to);
      for (const float part : loss.losses.to_vector()) total += part;
    }
    if (gradients != nullptr) *gradients = {over_ranks(to.weight), over_ranks(to.bias)};
    return over_ranks(total);
  }

 private:
  struct Block {
    int fold;
    std::span<const Index> samples;
    Batch kept{};
  };

  Batch load(const Block& block) const {
    const auto [x, targets] = load_batch(data_, block.samples);
    return {x.to(device_), targets.to(device_)};
  }

  /// On the host.
  Tensor over_ranks(const Tensor& own) const {
    if (AllReduce* all_reduce = options_.ranks->all_reduce_on(device_)) {
      all_reduce->start(own);
      all_reduce->finish();
    }
    return own.to(Device::cpu());
  }

  double over_ranks(double own) const {
    double total = 0;
    for (const std::string& bytes :
         options_.ranks->gather({reinterpret_cast<const char*>(&own), sizeof own})) {
      double part = 0;
      std::memcpy(&part, bytes.data(), sizeof part);
      total += part;
    }
    return total;
  }

  const Task& task_;
  const Dataset& data_;
  const Folds& folds_;
  Device device_;
  const HeadOptions& options_;
  std::vector<Block> blocks_;
};

}  // namespace vit::detail
