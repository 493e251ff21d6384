/// The model's forward and backward passes.
#pragma once

#include <algorithm>

#include "vit/models/vision_transformer.hpp"
#include "vit/nn/passes.hpp"

namespace vit {

VIT_API Tensor VisionTransformer::on_forward(const Tensor& images, Tape& tape) const {
  const Tensor embedding = embedding_of(images, tape);
  return head_ ? head_->forward(embedding, tape) : embedding;
}

VIT_API Tensor VisionTransformer::on_backward(const Tensor& dy, Tape& tape) {
  Tensor dx = pool_backward(head_ ? head_->backward(dy, tape) : dy, tape);
  if (head_) tape.report_finished(*this, *head_);
  tape.report_finished(*this, norm_);
  return encode_backward(std::move(dx), tape);
}

VIT_API Tensor VisionTransformer::embedding_of(const Tensor& images, Tape& whole_tape) const {
  return run_body(images, whole_tape, *recorded_embedding_, [&](const Tensor& x, Tape& tape) {
    // If the head sees the class token alone, the last block computes no other.
    const bool class_token_only =
        config_.pooling == Pooling::class_token && tape.attention_maps() == nullptr;
    return pool(encode(x, class_token_only ? 1 : config_.num_tokens(), tape), tape);
  });
}

/// From images to the last block's first `outputs` tokens.
VIT_API PendingSum VisionTransformer::encode(const Tensor& images, Index outputs,
                                             Tape& tape) const {
  const Index frozen = tape.is_raw_input(images) ? frozen_stages() : 0;
  PendingSum x;  // [B, N, D]
  {
    const auto unsaved = tape.paused(frozen > 0);
    x = {dropout_.forward(tokens_.forward(patches_.forward(images, tape), tape), tape)};
    if (first_norm_) x = {first_norm_->forward(x.x, tape)};
  }
  for (Index i = 0; i < config_.depth; ++i) {
    const auto unsaved = tape.paused(frozen > 1 + i);
    x = blocks_[i].advance(x, i + 1 == config_.depth ? outputs : config_.num_tokens(), tape);
  }
  tape.save(frozen);
  return x;
}

VIT_API Tensor VisionTransformer::encode_backward(Tensor dx, Tape& tape) {
  const auto frozen = tape.restore<Index>();
  for (Index i = config_.depth - 1; i >= 0 && frozen <= 1 + i; --i) {
    dx = blocks_[i].advance_backward(dx, tape);
    tape.report_finished(*this, blocks_[i]);
  }
  if (frozen > 0) return {};
  if (first_norm_) dx = first_norm_->backward(dx, tape);
  return patches_.backward(tokens_.backward(dropout_.backward(dx, tape), tape), tape);
}

VIT_API Tensor VisionTransformer::pool(const PendingSum& tokens, Tape& tape) const {
  if (config_.pooling == Pooling::mean)
    return norm_.forward(pooling_->forward(added_up(tokens), tape), tape);
  return pooling_->forward(norm_.add_and_normalize(tokens, tape).y, tape);
}

VIT_API Tensor VisionTransformer::pool_backward(const Tensor& dy, Tape& tape) {
  if (config_.pooling == Pooling::mean) return pooling_->backward(norm_.backward(dy, tape), tape);
  return norm_.add_and_normalize_backward(pooling_->backward(dy, tape), {}, tape);
}

/// How many of the first stages (the embedding, then each block) are frozen. Backward ends there.
VIT_API Index VisionTransformer::frozen_stages() const {
  if (!tokens_.is_frozen() || !patches_.is_frozen() || (first_norm_ && !first_norm_->is_frozen()))
    return 0;
  const auto is_frozen = [](const Layer& block) { return block.is_frozen(); };
  return 1 + (std::find_if_not(blocks_.begin(), blocks_.end(), is_frozen) - blocks_.begin());
}

VIT_API Tensor VisionTransformer::embed(const Tensor& images) const {
  return infer(images, [&](const Tensor& x, Tape& tape) { return embedding_of(x, tape); });
}

VIT_API Tensor VisionTransformer::forward_features(const Tensor& images) const {
  return infer(images, [&](const Tensor& all, Tape& whole_tape) {
    return run_body(all, whole_tape, *recorded_features_, [&](const Tensor& x, Tape& tape) {
      const PendingSum tokens = encode(x, config_.num_tokens(), tape);
      return config_.pooling == Pooling::mean ? added_up(tokens)
                                              : norm_.add_and_normalize(tokens, tape).y;
    });
  });
}

/// `body(images, tape)`, in the way that is fastest for inference on the device.
VIT_API Tensor VisionTransformer::run_body(const Tensor& images, Tape& tape,
                                           RecordedInference& recorded,
                                           FunctionRef<Tensor(const Tensor&, Tape&)> body) const {
  constexpr Index kTokensAPass = 400;      // enough to pay for reading the weights
  constexpr Index kLaunchBound = 1 << 21;  // elements in a batch's tokens
  if (!tape.is_inference() || tape.attention_maps() != nullptr || images.rank() != 4)
    return body(images, tape);
  const auto infer_part = [&](const Tensor& part) {
    Tape own = Tape::inference();
    return body(part, own);
  };
  if (!device().is_host()) {
    const bool small = images.dim(0) * config_.num_tokens() * config_.embed_dim <= kLaunchBound;
    return small ? recorded.run(images, placement(), infer_part) : infer_part(images);
  }
  recorded.forget();  // the model may have left a GPU
  return infer_in_passes(images, std::max<Index>(kTokensAPass / config_.num_tokens(), 1),
                         infer_part);
}

}  // namespace vit
