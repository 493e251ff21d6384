/// The ops of patch dropout: a random subset of each sample's tokens, and the way back.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "vit/cpu/tokens.hpp"

namespace vit::cpu {
namespace detail {

/// Calls `move(row in all the tokens, row in the subset)`. The second is -1 for a dropped token.
template <class Move>
void for_each_token(const TokenSubset& subset, Index width, const Move& move) {
  const std::int32_t* places = subset.places.data<std::int32_t>();
  const Index patches = subset.places.dim(1);
  for_each_sample(subset.places.dim(0), patches * width, [&](Index sample) {
    for (Index token = 0; token < subset.all_tokens(); ++token) {
      const Index patch = token - subset.prefix;
      const Index place = patch < 0 ? token : subset.prefix + places[sample * patches + patch];
      move(sample * subset.all_tokens() + token,
           place < subset.tokens() ? sample * subset.tokens() + place : -1);
    }
  });
}

}  // namespace detail

inline Tensor shuffled_places(const Tensor& batch, Index count, const DropoutMask& mask) {
  Tensor places = Tensor::empty({batch.dim(0), count}, DType::i32);
  std::vector<std::int32_t> order(count);
  for (Index sample = 0; sample < batch.dim(0); ++sample) {
    const RandomKey key = mask.of_sample(sample).key;
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::int32_t item) { return key.word(item); });
    std::int32_t* own = places.data<std::int32_t>() + sample * count;
    for (std::int32_t place = 0; place < count; ++place) own[order[place]] = place;
  }
  return places;
}

inline Tensor gather_tokens(const Tensor& x, const TokenSubset& subset) {
  Tensor y = x.empty_like(x.shape().with(1, subset.tokens()));
  const Matrix from = as_matrix(x);
  const Matrix to = as_matrix(y);
  detail::for_each_token(subset, to.row_stride, [&](Index token, Index place) {
    if (place >= 0) copy(to.row(place), from.row(token), to.row_stride);
  });
  return y;
}

inline Tensor scatter_tokens(const Tensor& y, const TokenSubset& subset) {
  Tensor x = y.empty_like(y.shape().with(1, subset.all_tokens()));
  const Matrix from = as_matrix(y);
  const Matrix to = as_matrix(x);
  detail::for_each_token(subset, to.row_stride, [&](Index token, Index place) {
    if (place >= 0) return copy(to.row(token), from.row(place), to.row_stride);
    std::fill_n(to.row(token), to.row_stride, 0.0F);
  });
  return x;
}

inline void add_token_subset_ops(Backend& ops) {
  ops.shuffled_places = shuffled_places;
  ops.gather_tokens = gather_tokens;
  ops.scatter_tokens = scatter_tokens;
}

}  // namespace vit::cpu
