#pragma once

#include <memory>
#include <span>
#include <vector>

#include "vit/core/communicator.hpp"
#include "vit/train/task.hpp"

namespace vit {

/// The samples of one update, for those who work on parts of it. However it is cut up, each sample
/// is augmented and mixed alike.
class UpdateSamples {
 public:
  struct Options {
    RandomKey augmentation{};
    const Task* mixer = nullptr;  ///< a task that mixes samples
    RandomKey mix_key{};
  };

  /// If the data streams, this rank's samples start to load now.
  UpdateSamples(const Dataset& data, std::span<const Index> indices, const Options& options,
                const Communicator& ranks = Communicator::alone())
      : data_(data),
        indices_(indices),
        own_(ranks.piece_of(std::ssize(indices))),
        options_(options) {
    if (data.streams() && own_.size() > 0)
      pending_ = std::make_unique<PendingBatch>(data, needed_for(own_), options.augmentation);
  }

  /// Those of all ranks.
  std::span<const Index> indices() const { return indices_; }
  /// Where this rank's are among them.
  Range own() const { return own_; }
  RandomKey augmentation() const { return options_.augmentation; }

  /// Loads them once and keeps them there, for a benchmark that learns from them again and again.
  void keep_on(Device device) {
    const auto [images, labels] = load(own_);
    kept_ = {images.to(device), labels.to(device)};
  }

  /// A part of this rank's. Many threads may ask at once.
  Batch load(Range part) const {
    const Index first = part.begin - own_.begin;
    if (kept_.images.defined()) return kept_.slice(first, first + part.size());
    Batch loaded = pending_ != nullptr
                       ? pending_->get().slice(first, first + part.size() + partners())
                       : load_batch(data_, needed_for(part), options_.augmentation);
    if (options_.mixer == nullptr) return loaded;
    return options_.mixer->mix(loaded, options_.mix_key).slice(1, 1 + part.size());
  }

 private:
  /// Mixing needs the sample before a part too.
  Index partners() const { return options_.mixer != nullptr ? 1 : 0; }

  std::vector<Index> needed_for(Range part) const {
    std::vector<Index> needed;
    needed.reserve(part.size() + partners());
    for (Index i = part.begin - partners(); i < part.end; ++i)
      needed.push_back(i < 0 ? indices_.back() : indices_[i]);
    return needed;
  }

  const Dataset& data_;
  std::span<const Index> indices_;
  Range own_;
  Options options_;
  std::unique_ptr<PendingBatch> pending_;
  Batch kept_;
};

}  // namespace vit
