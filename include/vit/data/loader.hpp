#pragma once

#include <cstdint>
#include <iterator>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "vit/data/batch.hpp"

namespace vit {

/// One pass over a data set: its order, and the key of its augmentation.
struct Epoch {
  Epoch(Index samples, std::uint64_t seed, Index number, bool shuffle)
      : order(samples), augmentation(key_for(RandomUse::augmentation, seed)[number]) {
    std::iota(order.begin(), order.end(), 0);
    if (!shuffle) return;
    // Not std::shuffle, whose result differs between standard libraries.
    Random random(key_for(RandomUse::shuffle, seed)[number]);
    for (Index i = samples - 1; i > 0; --i) std::swap(order[i], order[random.below(i + 1)]);
  }

  /// The indices of one batch. The last one may be short.
  std::span<const Index> batch(Index index, Index batch_size) const {
    const Index first = index * batch_size;
    return std::span(order).subspan(first, std::min(batch_size, std::ssize(order) - first));
  }

  std::vector<Index> order;
  RandomKey augmentation;
};

struct LoaderOptions {
  Index batch_size = 64;
  bool shuffle = true;
  std::uint64_t seed = 0;
};

/// Batches for a range-based `for`. Each such loop is the next epoch, with an order of its own.
class DataLoader {
 public:
  explicit DataLoader(const Dataset& data, const LoaderOptions& options = {})
      : data_(data), options_(options) {
    require(options.batch_size > 0, "DataLoader: batch_size must be positive, not ",
            options.batch_size);
    options_.batch_size = std::min(options.batch_size, Index{1} << 40);  // sums must not overflow
  }
  explicit DataLoader(const Dataset&&, const LoaderOptions& = {}) = delete;

  class Iterator {
   public:
    Batch operator*() const {
      return present_ != nullptr ? present_->get()
                                 : load_batch(loader_->data_, indices(index_), epoch_.augmentation);
    }
    Iterator& operator++() {
      ++index_;
      present_ = std::exchange(next_, prefetch(index_ + 1));
      return *this;
    }
    bool operator==(std::default_sentinel_t /*end*/) const { return index_ == loader_->size(); }

   private:
    friend DataLoader;
    Iterator(const DataLoader& loader, Epoch epoch) : loader_(&loader), epoch_(std::move(epoch)) {}

    std::span<const Index> indices(Index batch) const {
      return epoch_.batch(batch, loader_->options_.batch_size);
    }

    std::shared_ptr<PendingBatch> prefetch(Index batch) const {
      if (!loader_->data_.streams() || batch >= loader_->size()) return nullptr;
      return std::make_shared<PendingBatch>(loader_->data_, indices(batch), epoch_.augmentation);
    }

    const DataLoader* loader_;
    Epoch epoch_;
    Index index_ = 0;
    std::shared_ptr<PendingBatch> present_ = prefetch(0);
    std::shared_ptr<PendingBatch> next_ = prefetch(1);
  };

  /// The batches in an epoch.
  Index size() const { return ceil_div(data_.size(), options_.batch_size); }

  /// Chooses the epoch that the next loop gives.
  void set_epoch(Index epoch) { next_epoch_ = epoch; }

  Iterator begin() {
    return {*this, Epoch(data_.size(), options_.seed, next_epoch_++, options_.shuffle)};
  }
  static std::default_sentinel_t end() { return {}; }

 private:
  const Dataset& data_;
  LoaderOptions options_;
  Index next_epoch_ = 0;
};

}  // namespace vit
