#pragma once

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "vit/core/communicator.hpp"
#include "vit/train/flat_parameters.hpp"

namespace vit {

/// Adds up an update's gradients: those of this process's threads, each in its lane, and then those
/// of the ranks. Backward finishes the flat buffer roughly from its end to its start, so buckets
/// leave in that order while it is still running.
class GradientSum {
 public:
  /// `over_ranks` is null for a process on its own.
  GradientSum(FlatParameters& flat, int lanes, Summation* over_ranks)
      : flat_(flat), lanes_(lanes), over_ranks_(over_ranks) {}

  void begin() {
    if (over_ranks_ == nullptr) return;
    // Large enough that a sum's latency is lost in it, and small enough to leave early.
    const Index least_floats = std::max<Index>(1 << 20, flat_.gradients().size() / 16);
    buckets_.clear();
    sent_ = 0;
    for (std::size_t i = flat_.entries().size(); i-- > 0;) {
      const FlatParameters::Entry& entry = flat_.entries()[i];
      if (!entry.packed) continue;
      if (buckets_.empty() || buckets_.back().place.size() >= least_floats)
        buckets_.push_back({entry.place});
      buckets_.back().place.begin = entry.place.begin;
      buckets_.back().awaited += lanes_;
      bucket_of_[entry.parameter.identity()] = buckets_.size() - 1;
    }
  }

  /// A lane says, once at most, that it will add nothing more to this layer's gradients.
  void finished(const Layer& layer) {
    if (over_ranks_ == nullptr) return;
    const Parameters parameters = layer.parameters();
    const std::lock_guard lock(mutex_);
    for (const Parameter& parameter : parameters) {
      if (parameter.trainable()) --buckets_[bucket_of_.at(parameter.identity())].awaited;
    }
    while (sent_ < buckets_.size() && buckets_[sent_].awaited == 0) send(buckets_[sent_++].place);
  }

  /// Lane 0 then holds the whole sum, and `totals` has been added up over the ranks too.
  void finish(const Tensor& totals) {
    if (over_ranks_ == nullptr) return add_lanes({0, flat_.gradients().size()});
    while (sent_ < buckets_.size()) send(buckets_[sent_++].place);
    over_ranks_->start(totals);
    over_ranks_->finish();
  }

 private:
  struct Bucket {
    Range place;
    Index awaited = 0;  // reports: one for each parameter and lane
  };

  Tensor part(Range place, int lane = 0) const {
    return flat_.gradients(lane).slice(place.begin, place.end);
  }

  void add_lanes(Range place) const {
    for (int lane = 1; lane < lanes_; ++lane)
      flat_.gradients().backend().accumulate(part(place), part(place, lane));
  }

  void send(Range place) const {
    add_lanes(place);
    over_ranks_->start(part(place));
  }

  FlatParameters& flat_;
  int lanes_;
  Summation* over_ranks_;

  std::mutex mutex_;
  std::vector<Bucket> buckets_;  // from the buffer's end
  std::unordered_map<const void*, std::size_t> bucket_of_;
  std::size_t sent_ = 0;
};

}  // namespace vit
