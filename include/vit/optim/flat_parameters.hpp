#pragma once

#include <algorithm>
#include <unordered_set>
#include <vector>

#include "vit/core/backend.hpp"
#include "vit/optim/parameter_groups.hpp"

namespace vit {

/// An optimizer's parameters. The trainable ones live side by side in one buffer, as do their
/// gradients and Adam's moments, so that zeroing, clipping and the update are one pass each.
class FlatParameters {
 public:
  struct Entry {
    Parameter parameter;
    std::size_t group;
    Index updates = 0;  ///< how often it has been updated
    Tensor mean{};      ///< undefined until it is first trainable
    Tensor variance{};
    bool packed = false;
    Range place{};  ///< in the buffers, with its padding
    Index replacements = 0;
  };

  explicit FlatParameters(const std::vector<ParameterGroup>& groups) {
    std::unordered_set<const void*> seen;
    for (std::size_t group = 0; group < groups.size(); ++group) {
      for (const Parameter& parameter : groups[group].parameters) {
        require(seen.insert(parameter.identity()).second, "optimizer: it was given ",
                parameter.name(), " twice");
        entries_.push_back({parameter, group});
        parameter.state_->has_had_optimizer = true;
        entries_.back().replacements = parameter.state_->replacements;
      }
    }
    require(!entries_.empty(), "optimizer: it was given no parameters");
    pack();
  }

  /// The copy has moments of its own, and takes the parameters into its buffers when it is used.
  FlatParameters(const FlatParameters& other) : entries_(other.entries_) {
    for (Entry& entry : entries_) {
      entry.packed = false;
      if (!entry.mean.defined()) continue;
      entry.mean = entry.mean.clone();
      entry.variance = entry.variance.clone();
    }
  }
  FlatParameters& operator=(const FlatParameters& other) { return *this = FlatParameters(other); }
  FlatParameters(FlatParameters&&) = default;
  FlatParameters& operator=(FlatParameters&&) = default;

  std::vector<Entry>& entries() { return entries_; }
  const Tensor& values() const { return buffers_.values; }
  const Tensor& gradients(std::size_t replica = 0) const { return replicas_[replica]; }

  AdamTensors slice(Range range) const {
    const auto part = [&](const Tensor& buffer) { return buffer.slice(range.begin, range.end); };
    return {part(buffers_.values), part(buffers_.gradients), part(buffers_.mean),
            part(buffers_.variance),
            buffers_.bf16_values.defined() ? part(buffers_.bf16_values) : Tensor{}};
  }

  /// Call it with each update. On a GPU in bf16 the update also rounds the new values into a buffer
  /// of their own, which the GEMMs then use as it is.
  void mark_changed() {
    const auto is_bf16 = [&](const Entry& entry) {
      return entry.parameter.precision() == DType::bf16 && !values().device().is_host();
    };
    const std::uint64_t time = ChangeClock::tick();
    const Tensor no_copy;
    for (const Entry& entry : entries_) {
      const auto added = entry.parameter.state_->newcomer.lock();
      require(!added || added->has_had_optimizer || added->gradients.empty(),
              "optimizer: the model has been given a head since it was made, or LoRA adapters; "
              "make it again");
      if (!entry.packed) continue;
      if (is_bf16(entry) && !buffers_.bf16_values.defined())
        buffers_.bf16_values = values().backend().convert(values(), DType::bf16);
      is_bf16(entry) ? entry.parameter.mark_changed(view(buffers_.bf16_values, entry), time)
                     : entry.parameter.mark_changed(no_copy, time);
    }
  }

  /// Packs again if a parameter has been moved, frozen or unfrozen, or taken by another optimizer.
  void refresh() {
    const auto in_place = [&](const Entry& entry) {
      if (!entry.parameter.trainable()) return !entry.packed;
      return entry.packed && entry.parameter.has_grad() &&
             entry.parameter.value().raw() ==
                 static_cast<float*>(values().raw()) + entry.place.begin &&
             entry.parameter.replica(0).raw() ==
                 static_cast<float*>(gradients().raw()) + entry.place.begin;
    };
    require(!entries_.empty(), "optimizer: it has been moved from");
    if (!values().defined() || !std::all_of(entries_.begin(), entries_.end(), in_place)) pack();
  }

  /// Gives each parameter this many gradients, for as many threads to add to.
  void set_replicas(std::size_t count) {
    if (count == replicas_.size()) return;
    replicas_.resize(count);
    pack();
  }

  /// Whether anything has called a parameter's `grad()` since the last time that this was asked.
  /// That is replica 0, so threads cannot share such a model's batch.
  bool take_use_without_tape() {
    bool used = false;
    for (const Entry& entry : entries_) {
      std::atomic<bool>& flag = entry.parameter.state_->used_without_tape;
      used |= flag && flag.exchange(false);
    }
    return used;
  }

 private:
  void pack() {
    const auto first_trainable =
        std::find_if(entries_.begin(), entries_.end(),
                     [](const Entry& entry) { return entry.parameter.trainable(); });
    const Device device = first_trainable == entries_.end()
                              ? Device::cpu()
                              : first_trainable->parameter.value().device();
    const Index alignment = device.is_host() ? 16 : 64;  // a cache line, on a GPU in bf16 too
    Index size = 0;
    for (const Entry& entry : entries_) {
      if (!entry.parameter.trainable()) continue;
      const Tensor& value = entry.parameter.value();
      require(value.device() == device, "optimizer: ", entry.parameter.name(), " is on ",
              value.device(), ", and others are on ", device);
      size += round_up(value.size(), alignment);
    }

    const auto buffer = [&] { return Tensor::zeros({size}, DType::f32, device); };
    std::generate(replicas_.begin(), replicas_.end(), buffer);
    buffers_ = {buffer(), replicas_.front()};
    Index offset = 0;
    for (Entry& entry : entries_) {
      entry.packed = entry.parameter.trainable();
      if (!entry.packed) continue;
      entry.place = {offset, offset + round_up(entry.parameter.value().size(), alignment)};
      offset = entry.place.end;
      move_in(entry);
    }
    // Nothing else fits the weights' old blocks. Freed before the moments exist, they add no peak.
    if (device.is_host()) device.release_cached_memory();
    buffers_.mean = buffer();
    buffers_.variance = buffer();
    for (Entry& entry : entries_) {
      if (entry.packed) move_moments_in(entry);
    }
  }

  static Tensor view(const Tensor& buffer, const Entry& entry) {
    const Shape& shape = entry.parameter.value().shape();
    return buffer.slice(entry.place.begin, entry.place.begin + shape.elements()).reshape(shape);
  }

  void move_in(Entry& entry) const {
    const auto own = [&](const Tensor& buffer) { return view(buffer, entry); };
    std::vector<Tensor> gradients(replicas_.size());
    std::transform(replicas_.begin(), replicas_.end(), gradients.begin(), own);
    entry.parameter.move_into(own(buffers_.values), std::move(gradients));
  }

  void move_moments_in(Entry& entry) const {
    const auto own = [&](const Tensor& buffer) { return view(buffer, entry); };
    const Index known = std::exchange(entry.replacements, entry.parameter.state_->replacements);
    if (!entry.mean.defined() || known != entry.replacements) entry.updates = 0;
    if (entry.updates > 0) {
      own(buffers_.mean).copy_from(entry.mean);
      own(buffers_.variance).copy_from(entry.variance);
    }
    entry.mean = own(buffers_.mean);
    entry.variance = own(buffers_.variance);
  }

  std::vector<Entry> entries_;
  AdamTensors buffers_;
  std::vector<Tensor> replicas_{Tensor{}};
};

}  // namespace vit
