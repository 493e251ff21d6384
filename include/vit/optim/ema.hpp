#pragma once

#include <algorithm>
#include <vector>

#include "vit/optim/optimizer.hpp"

namespace vit {

/// Wraps an optimizer, and keeps an exponential moving average of the weights that it trains.
/// A frozen parameter has no average; once it is unfrozen, its average starts from its value.
class Ema {
 public:
  /// The optimizer must outlive it.
  Ema(Optimizer& optimizer, double decay) : optimizer_(optimizer), decay_(decay) {
    require(decay >= 0 && decay < 1, "Ema: the decay must be at least 0 and below 1, not ", decay);
    follow_layout();
  }
  Ema(const Ema&) = delete;
  Ema& operator=(const Ema&) = delete;

  void step(const StepOptions& options = {}) {
    follow_layout();
    optimizer_.step(options);
    update();
  }

  /// The second half of `step`, for a caller that steps the optimizer itself.
  void update() {
    // The decay warms up, so that the average spans about the last tenth of a short run and the
    // initial weights have no part in it.
    const auto age = static_cast<double>(updates++);
    const auto rate = static_cast<float>(1 - std::min(decay_, age / (age + 9)));
    for_each_piece([&](const Tensor& weights, const Tensor& average) {
      const Backend& ops = weights.backend();
      ops.accumulate(average, ops.scale(ops.add(weights, ops.scale(average, -1)), rate));
    });
  }

  /// Swaps the weights and their averages. Swap them back before the next step.
  void exchange() {
    for_each_piece([](const Tensor& weights, const Tensor& average) {
      const Tensor before = weights.clone();
      weights.copy_from(average);
      average.copy_from(before);
    });
    for (const FlatParameters::Entry& entry : optimizer_.flat().entries()) {
      if (entry.packed) entry.parameter.mark_changed();
    }
  }

  /// Runs `work` while the model has the averaged weights.
  void with_average(FunctionRef<void()> work) {
    exchange();
    try {
      work();
    } catch (...) {
      exchange();
      throw;
    }
    exchange();
  }

  struct Average {
    Parameter parameter;
    Tensor value;  ///< a view, not a copy
  };

  /// One for each trainable parameter.
  const std::vector<Average>& averages() {
    follow_layout();
    return averages_;
  }

  Index updates = 0;  ///< so far

 private:
  /// On the CPU the pieces are small enough for the temporaries to stay in cache.
  void for_each_piece(FunctionRef<void(const Tensor& weights, const Tensor& average)> work) {
    follow_layout();
    const Tensor& weights = optimizer_.flat().values();
    const Index size = weights.size();
    const Index piece = weights.device().is_host() ? 1 << 14 : 1 << 24;
    const auto pieces = [&](Range range) {
      for (Index first = range.begin * piece; first < range.end * piece; first += piece) {
        const Index end = std::min(first + piece, size);
        work(weights.slice(first, end), buffer_.slice(first, end));
      }
    };
    const Index count = ceil_div(size, piece);
    weights.device().is_host() ? parallel_for(count, 8 * piece, pieces) : pieces({0, count});
  }

  /// Gives the averages the places that their weights have in the optimizer's flat buffer.
  void follow_layout() {
    FlatParameters& flat = optimizer_.flat();
    if (has_layout_of(flat)) return;
    buffer_ = flat.values().clone();
    const std::vector<Average> before = std::exchange(averages_, {});
    for (const FlatParameters::Entry& entry : flat.entries()) {
      if (!entry.packed) continue;
      const Shape& shape = entry.parameter.shape();
      const Index offset = entry.place.begin;
      const Tensor value = buffer_.slice(offset, offset + shape.elements()).reshape(shape);
      const auto known = std::ranges::find_if(
          before, [&](const Average& average) { return is_of(average, entry); });
      if (known != before.end()) value.copy_from(known->value);
      averages_.push_back({entry.parameter, value});
    }
  }

  bool has_layout_of(FlatParameters& flat) const {
    if (!buffer_.defined() || buffer_.device() != flat.values().device()) return false;
    auto average = averages_.begin();
    for (const FlatParameters::Entry& entry : flat.entries()) {
      if (!entry.packed) continue;
      if (average == averages_.end() || !is_of(*average, entry)) return false;
      ++average;
    }
    return average == averages_.end();
  }

  static bool is_of(const Average& average, const FlatParameters::Entry& entry) {
    return average.parameter.identity() == entry.parameter.identity() &&
           average.value.shape() == entry.parameter.shape();
  }

  Optimizer& optimizer_;
  double decay_;
  Tensor buffer_;
  std::vector<Average> averages_;
};

}  // namespace vit
