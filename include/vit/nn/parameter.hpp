#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "vit/core/backend.hpp"

namespace vit {

/// A shared handle to a trained tensor and its gradient. It converts to its value. It knows when
/// the value has changed, and keeps the low-precision copy that GEMMs read up to date.
class Parameter {
 public:
  explicit Parameter(const Tensor& value) : state_(std::make_shared<State>()) {
    state_->value = value.tracked();
  }
  // No move, so that no handle is ever null.
  Parameter(const Parameter&) = default;
  Parameter& operator=(const Parameter&) = default;

  /// Its path in the layer whose `parameters()` gave this handle, such as "blocks.0.norm1.bias".
  const std::string& name() const { return name_; }
  Parameter named(std::string name) const {
    Parameter handle = *this;
    handle.name_ = std::move(name);
    return handle;
  }

  /// The same for all handles to one parameter.
  const void* identity() const { return state_.get(); }

  /// Copies of this handle follow the weight, until it changes its device or its shape.
  const Tensor& value() const {
    if (state_->only_prepared) restore_value();
    return state_->value;
  }
  const Shape& shape() const { return state_->value.shape(); }
  operator const Tensor&() const { return value(); }
  operator Weight() const { return operand(false); }

  /// As a GEMM's operand. A stale low-precision copy is made anew if `reused`, as in inference
  /// or if frozen. In training it would serve one step, so the GEMM converts the values as it runs.
  Weight operand(bool reused) const {
    const bool needs_no_value = reused && state_->only_prepared;
    return {needs_no_value ? Tensor::wrap<float>(nullptr, shape()) : value().borrowed(),
            state_->precision, prepared(reused)};
  }

  /// As a bias for activations of this type.
  Tensor bias_for(DType activations, bool reused) const {
    const auto copy = activations == DType::f32 ? nullptr : prepared(reused);
    return copy != nullptr && copy->dtype() == activations ? *copy : value().borrowed();
  }

  DType precision() const { return state_->precision; }
  void set_precision(DType precision) const {
    if (state_->precision != precision) take(value());
    state_->precision = precision;
    if (!state_->value.device().is_host()) prepared(true);  // a graph cannot, as it is recorded
  }

  /// What backward has added up. It is made on first use, and is undefined while the parameter is
  /// frozen. A layer's backward should ask its tape instead: see `Tape::gradient`.
  const Tensor& grad() const {
    if (!state_->used_without_tape) state_->used_without_tape = true;
    return replica(0);
  }
  bool has_grad() const { return !state_->gradients.empty(); }

  bool trainable() const { return state_->trainable; }
  void unfreeze() const { state_->trainable = true; }
  void freeze() const {
    state_->trainable = false;
    state_->gradients.clear();
  }

  void to(Device device) const {
    if (device == state_->value.device()) return;
    take(value().to(device).tracked());
    state_->precision = DType::f32;
    if (has_grad()) state_->gradients = {replica(0).to(device).tracked()};
  }

  /// Takes another value, of any shape, on the same device. The gradient starts afresh.
  void replace(const Tensor& new_value) const {
    take(new_value.to(value().device()).tracked());
    state_->gradients.clear();
    ++state_->replacements;
  }

  /// Makes an optimizer that has this parameter refuse to step while none has `newcomer`.
  void expect_optimizer_for(const Parameter& newcomer) const {
    if (state_->has_had_optimizer) state_->newcomer = newcomer.state_;
  }

  /// On the `ChangeClock`.
  std::uint64_t changed_at() const { return storage().written_at; }

  /// For a write that no `Tensor` saw. `copy`, if given, has the new value in low precision.
  void mark_changed(const Tensor& copy = {}, std::uint64_t time = ChangeClock::tick()) const {
    if (state_->only_prepared) return;  // there is nothing that could have been written to
    storage().written_at.store(time, std::memory_order_relaxed);
    if (state_->precision != DType::f32) keep(copy);
  }

  /// True from `mark_loaded` until the value is written to.
  bool is_as_loaded() const { return state_->loaded_at == changed_at(); }
  void mark_loaded() const {
    mark_changed();
    state_->loaded_at = changed_at();
  }

  /// For a loader: takes a tensor of this shape, with no copy.
  void load(const Tensor& values) const {
    state_->only_prepared = false;
    take(values.tracked());
    mark_loaded();
  }

  /// The same for what `prepare_weight` made in this precision. Inference needs no more. Whatever
  /// asks for the value gets fp32 numbers that are made from it, with its rounding.
  void load_prepared(const Tensor& prepared) const {
    load(Tensor::wrap<float>(nullptr, shape()));
    keep(prepared);
    state_->only_prepared = true;
  }

  /// Loads a copy of a parameter of this shape. On the CPU it must have this precision too.
  void copy_from(const Parameter& other) const {
    other.state_->only_prepared ? load_prepared(*other.prepared(true))
                                : load(other.value().clone());
    if (const auto copy = other.prepared(false); copy && copy->device().is_host()) keep(*copy);
    state_->loaded_at = other.is_as_loaded() ? changed_at() : 0;
  }

  /// Changes when the value or its low-precision copy moves. A graph holds both addresses.
  std::uint64_t placement() const {
    const auto copy = prepared(true);
    const auto address = [](const Tensor& x) { return reinterpret_cast<std::uintptr_t>(x.raw()); };
    return RandomKey{address(value())}[copy != nullptr ? address(*copy) : 0][state_->taken_at].bits;
  }

 private:
  friend class FlatParameters;
  friend class Tape;

  struct State {
    Tensor value;
    std::vector<Tensor> gradients;  // a replica for each thread that has a slice of the batch
    bool trainable = true;
    std::atomic<bool> used_without_tape = false;
    DType precision = DType::f32;
    Index replacements = 0;
    bool has_had_optimizer = false;
    std::weak_ptr<State> newcomer;
    std::uint64_t taken_at = ChangeClock::tick();
    std::uint64_t loaded_at = 0;

    std::mutex mutex;  // for all below
    std::shared_ptr<const Tensor> prepared;
    std::uint64_t prepared_at = 0;
    std::atomic<bool> only_prepared = false;  // `value` has no elements
  };

  Storage& storage() const { return *state_->value.storage_; }

  /// The same weight in another form.
  void take(const Tensor& tracked) const {
    const bool loaded = is_as_loaded();
    state_->value = tracked;
    state_->prepared = nullptr;
    state_->taken_at = ChangeClock::tick();
    loaded ? mark_loaded() : mark_changed();
  }

  std::shared_ptr<const Tensor> prepared(bool make) const {
    if (state_->precision == DType::f32) return nullptr;
    const std::lock_guard lock(state_->mutex);
    if (state_->prepared && state_->prepared_at == changed_at() && !storage().exposed)
      return state_->prepared;
    const Tensor& values = state_->value;
    if (!make || values.device().driver().is_recording()) return nullptr;
    keep(values.backend().prepare_weight(values.borrowed(), state_->precision));
    return state_->prepared;
  }

  void keep(const Tensor& copy) const {
    state_->prepared = copy.defined() ? std::make_shared<const Tensor>(copy) : nullptr;
    state_->prepared_at = changed_at();
    storage().exposed = false;
  }

  void restore_value() const {
    const std::lock_guard lock(state_->mutex);
    if (!state_->only_prepared) return;
    state_->value.point_at(
        state_->value.backend().restore_weight(*state_->prepared, state_->precision, shape()));
    state_->only_prepared = false;
  }

  const Tensor& replica(std::size_t index) const {
    static const Tensor none;
    if (!trainable()) return none;
    if (!has_grad())
      state_->gradients = {Tensor::zeros(value().shape(), DType::f32, value().device()).tracked()};
    return state_->gradients[index];
  }

  /// Moves the value and the gradient into the given memory. Their handles follow.
  void move_into(const Tensor& memory, std::vector<Tensor> replicas) const {
    memory.copy_from(value());
    if (memory.device().is_host()) keep({});  // the first update would make it stale
    value().point_at(memory);
    if (has_grad()) {
      replicas[0].copy_from(replica(0));
      replica(0).point_at(replicas[0]);
    }
    replicas[0] = has_grad() ? replica(0) : replicas[0].tracked();
    state_->gradients = std::move(replicas);
  }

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
    count.total += parameter.shape().elements();
    if (parameter.trainable()) count.trainable += parameter.shape().elements();
  }
  return count;
}

}  // namespace vit
