#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "vit/core/backend.hpp"

namespace vit {

namespace detail {
/// Threads that work on slices of one batch each add to gradients of their own: their lane.
inline thread_local std::optional<std::size_t> gradient_lane;
}  // namespace detail

/// A shared handle to a trained tensor and its gradient. It converts to its value.
class Parameter {
 public:
  explicit Parameter(Tensor value) : state_(std::make_shared<State>(State{std::move(value)})) {}

  /// Its path in the layer whose `parameters()` gave this handle, such as "blocks.0.norm1.bias".
  const std::string& name() const { return name_; }

  Parameter named(std::string name) const {
    Parameter handle = *this;
    handle.name_ = std::move(name);
    return handle;
  }

  const Tensor& value() const { return state_->value; }
  operator const Tensor&() const { return state_->value; }

  /// As a product's operand, until the parameter next changes.
  operator Weight() const { return for_products(); }
  Weight for_products() const {
    return {value(), state_->precision, state_->prepared.defined() ? &state_->prepared : nullptr};
  }

  /// As a bias for activations of this type: the prepared copy if it has that type.
  const Tensor& value_for(DType activations) const {
    const Tensor& copy = state_->prepared;
    return activations != DType::f32 && copy.defined() && copy.dtype() == activations ? copy
                                                                                      : value();
  }

  DType precision() const { return state_->precision; }

  /// Sets the precision of the products with this weight, and copies it into a form for them.
  void prepare(DType precision) const {
    state_->precision = precision;
    state_->prepared = {};
    if (precision != DType::f32)
      state_->prepared = value().backend().prepare_weight(value(), precision);
    state_->placement = next_placement();
  }

  /// Call it when the value is written to: it drops the copy that `prepare` made, or takes the
  /// given one in its place.
  void mark_changed(const Tensor& prepared = {}) const {
    // No write unless it differs: other threads have this state in their caches.
    if (state_->prepared.raw() == prepared.raw()) return;
    state_->prepared = prepared;
    state_->placement = next_placement();
  }

  /// A number that no other parameter has, and that changes when the value or its copy moves.
  std::uint64_t placement() const { return state_->placement; }

  /// What backward adds to. It is made on first use, and is undefined while the parameter is
  /// frozen.
  const Tensor& grad() const {
    static const Tensor none;
    if (!state_->trainable) return none;
    std::vector<Tensor>& lanes = state_->gradients;
    require(!detail::gradient_lane || *detail::gradient_lane < lanes.size(),
            "a layer uses a parameter that its list_members does not list");
    if (lanes.empty())
      lanes.push_back(Tensor::zeros(value().shape(), DType::f32, value().device()));
    return lanes[detail::gradient_lane.value_or(0)];
  }

  bool has_grad() const { return !state_->gradients.empty(); }
  bool trainable() const { return state_->trainable; }

  void freeze() const {
    state_->trainable = false;
    state_->gradients.clear();
  }

  void unfreeze() const { state_->trainable = true; }

  void to(Device device) const {
    if (device == value().device()) return;
    state_->value = value().to(device);
    prepare(DType::f32);
    if (has_grad()) state_->gradients = {state_->gradients.front().to(device)};
  }

  /// Takes another value, of any shape, on the same device. The gradient starts afresh.
  void replace(const Tensor& new_value) const {
    state_->value = new_value.to(value().device());
    state_->prepared = {};
    state_->placement = next_placement();
    state_->gradients.clear();
    ++state_->replacements;
  }

  /// How often `replace` was called. What an optimizer knows of the old value is then void.
  Index replacements() const { return state_->replacements; }

  /// Moves the value and the gradient into the given memory. Further lanes are taken as they are.
  void move_into(const Tensor& new_value, std::vector<Tensor> gradient_lanes) const {
    new_value.copy_from(value());
    if (has_grad()) gradient_lanes.front().copy_from(state_->gradients.front());
    state_->value = new_value;
    state_->placement = next_placement();
    state_->gradients = std::move(gradient_lanes);
  }

  /// The same for all handles to one parameter.
  const void* identity() const { return state_.get(); }

 private:
  static std::uint64_t next_placement() {
    static std::atomic<std::uint64_t> count = 0;
    return ++count;
  }

  struct State {
    Tensor value;
    std::vector<Tensor> gradients{};
    bool trainable = true;
    DType precision = DType::f32;
    Tensor prepared{};
    std::uint64_t placement = next_placement();
    Index replacements = 0;
  };

  std::shared_ptr<State> state_;
  std::string name_;
};

using Parameters = std::vector<Parameter>;

struct ParameterCount {
  Index total = 0;
  Index trainable = 0;
};

inline ParameterCount count_parameters(const Parameters& parameters) {
  ParameterCount count;
  for (const Parameter& parameter : parameters) {
    count.total += parameter.value().size();
    if (parameter.trainable()) count.trainable += parameter.value().size();
  }
  return count;
}

}  // namespace vit
