#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "vit/core/dropout_mask.hpp"
#include "vit/core/scoped_value.hpp"
#include "vit/core/tensor.hpp"

namespace vit {

class Layer;

struct TapeOptions {
  /// Decides the dropout masks. The default is the next key of `manual_seed`'s stream.
  std::optional<RandomKey> key{};
  /// Where this pass's first sample stands in the whole batch, if it has only a slice of it.
  Index first_sample = 0;
  /// Makes backward go on to the images that the pass began with, as a saliency map needs.
  bool image_gradient = false;
  /// For recording a graph: where on the device the ops find the key, in place of `key`.
  const RandomKey* key_on_device = nullptr;
};

/// Holds what backward needs. Forward saves, and backward restores in the opposite order,
/// so layers hold parameters and nothing else.
class Tape {
 public:
  Tape() : Tape(TapeOptions{}) {}

  explicit Tape(const TapeOptions& options)
      : key_(options.key ? *options.key : next_random_key()),
        key_on_device_(options.key_on_device),
        first_sample_(options.first_sample),
        at_the_images_(!options.image_gradient) {
    stack<Tensor>().reserve(32);
  }

  /// A tape that keeps nothing. Attention layers add their weights to `attention_maps`, if given.
  static Tape inference(std::vector<Tensor>* attention_maps = nullptr) {
    return Tape(attention_maps, {});
  }

  bool is_inference() const { return inference_; }
  bool records() const { return records_; }

  /// While the result lives, and if `pause`, nothing is saved: for layers that backward will not
  /// reach.
  [[nodiscard]] ScopedValue<bool> paused(bool pause) { return {records_, records_ && !pause}; }
  std::vector<Tensor>* attention_maps() const { return attention_maps_; }

  /// Keeps tensors (their handles, not copies), shapes, masks, flags or numbers of the type
  /// `Index`.
  template <class... Items>
  void save(const Items&... items) {
    if (records_) (stack<Items>().push_back(items), ...);
  }

  /// The item of this type that was saved last.
  template <class Item = Tensor>
  Item restore() {
    std::vector<Item>& items = stack<Item>();
    require(!items.empty(), "Tape: backward restores more than forward saved");
    Item item = std::move(items.back());
    items.pop_back();
    return item;
  }

  /// The size of the saved tensors.
  std::size_t bytes() const {
    std::size_t total = 0;
    for (const Tensor& tensor : std::get<std::vector<Tensor>>(stacks_)) total += tensor.bytes();
    return total;
  }

  /// The mask of the model's next dropout site.
  DropoutMask next_mask(float rate, float path_rate) {
    return {rate, path_rate, key_, first_sample_, sites_++, key_on_device_};
  }

  /// For a model's backward to say that it has finished with the gradients of one of its parts, so
  /// that they can leave for the other ranks. It may say so once for each parameter.
  void report_finished(const Layer& model, const Layer& part) const {
    if (&model == watched_) on_finished_(part);
  }

  /// Only the outermost model is heard: one inside it may have its backward twice.
  void watch(const Layer& model, std::function<void(const Layer&)> on_finished) {
    watched_ = &model;
    on_finished_ = std::move(on_finished);
  }

  /// True if `x` is the pass's own input and no layer has touched it, so nobody needs its gradient.
  bool is_raw_input(const Tensor& x) const { return at_the_images_ && x.raw() == input_; }

 private:
  friend class Layer;

  /// One finished `Layer::forward`.
  struct Call {
    const Layer* layer;
    Shape output;
    DType output_type;
    DType input_type;
    std::size_t items_before;
  };

  Tape(std::vector<Tensor>* attention_maps, RandomKey key)
      : inference_(true), records_(false), attention_maps_(attention_maps), key_(key) {}

  /// Returns the number of saved items.
  std::size_t begin_call(const Tensor& x) {
    if (input_ == nullptr) input_ = x.raw();
    return items();
  }

  std::size_t items() const {
    return std::apply([](const auto&... stacks) { return (stacks.size() + ...); }, stacks_);
  }

  void end_call(const Call& call) {
    at_the_images_ = false;
    save(call);
  }

  template <class Item>
  std::vector<Item>& stack() {
    return std::get<std::vector<Item>>(stacks_);
  }

  std::tuple<std::vector<Tensor>, std::vector<Shape>, std::vector<DropoutMask>, std::vector<bool>,
             std::vector<Index>, std::vector<Call>>
      stacks_;
  bool inference_ = false;
  bool records_ = true;
  std::vector<Tensor>* attention_maps_ = nullptr;
  RandomKey key_;
  const RandomKey* key_on_device_ = nullptr;
  Index first_sample_ = 0;
  std::uint64_t sites_ = 0;
  const void* input_ = nullptr;
  const Layer* watched_ = nullptr;
  std::function<void(const Layer&)> on_finished_;
  bool at_the_images_ = false;
};

}  // namespace vit
