#pragma once

#include <algorithm>
#include <unordered_set>
#include <vector>

#include "vit/core/backend.hpp"
#include "vit/train/parameter_groups.hpp"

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
      }
    }
    require(!entries_.empty(), "optimizer: it was given no parameters");
    pack();
  }

  std::vector<Entry>& entries() { return entries_; }
  const Tensor& values() const { return buffers_.values; }
  const Tensor& gradients(std::size_t lane = 0) const { return lanes_[lane]; }

  AdamTensors slice(Range range) const {
    const auto part = [&](const Tensor& buffer) { return buffer.slice(range.begin, range.end); };
    return {part(buffers_.values), part(buffers_.gradients), part(buffers_.mean),
            part(buffers_.variance), buffers_.narrow.defined() ? part(buffers_.narrow) : Tensor{}};
  }

  /// Call it with each update. On a GPU in bf16 the update also rounds the new values into a buffer
  /// of their own, which the products then use as it is.
  void mark_changed() {
    const auto is_narrow = [&](const Entry& entry) {
      return entry.parameter.precision() == DType::bf16 && !values().device().is_host();
    };
    for (const Entry& entry : entries_) {
      if (!entry.packed) continue;
      if (is_narrow(entry) && !buffers_.narrow.defined())
        buffers_.narrow = Tensor::empty(values().shape(), DType::bf16, values().device());
      entry.parameter.mark_changed(is_narrow(entry) ? view(buffers_.narrow, entry) : Tensor{});
    }
  }

  /// Packs again if a parameter has been moved, frozen or unfrozen, or taken by another optimizer.
  void refresh() {
    const auto in_place = [&](const Entry& entry) {
      if (!entry.parameter.trainable()) return !entry.packed;
      return entry.packed && entry.parameter.has_grad() &&
             entry.parameter.value().raw() ==
                 static_cast<float*>(values().raw()) + entry.place.begin &&
             entry.parameter.grad().raw() ==
                 static_cast<float*>(gradients().raw()) + entry.place.begin;
    };
    if (!std::all_of(entries_.begin(), entries_.end(), in_place)) pack();
  }

  /// Gives each parameter this many gradients, for as many threads to add to.
  void set_lanes(std::size_t count) {
    if (count == lanes_.size()) return;
    lanes_.resize(count);
    pack();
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
    std::generate(lanes_.begin(), lanes_.end(), buffer);
    buffers_ = {buffer(), lanes_.front(), buffer(), buffer()};
    Index offset = 0;
    for (Entry& entry : entries_) {
      entry.packed = entry.parameter.trainable();
      if (!entry.packed) continue;
      entry.place = {offset, offset + round_up(entry.parameter.value().size(), alignment)};
      offset = entry.place.end;
      move_in(entry);
    }
  }

  static Tensor view(const Tensor& buffer, const Entry& entry) {
    const Shape& shape = entry.parameter.value().shape();
    return buffer.slice(entry.place.begin, entry.place.begin + shape.elements()).reshape(shape);
  }

  void move_in(Entry& entry) const {
    const auto own = [&](const Tensor& buffer) { return view(buffer, entry); };
    std::vector<Tensor> gradients(lanes_.size());
    std::transform(lanes_.begin(), lanes_.end(), gradients.begin(), own);
    entry.parameter.move_into(own(buffers_.values), std::move(gradients));
    const Index known = std::exchange(entry.replacements, entry.parameter.replacements());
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
  std::vector<Tensor> lanes_{Tensor{}};
};

}  // namespace vit
