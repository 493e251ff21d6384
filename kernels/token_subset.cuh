/// The ops of patch dropout: a random subset of each sample's tokens, and the way back.
#pragma once

#include "kernels/dropout.cuh"
#include "kernels/reduce.cuh"
#include "vit/core/backend.hpp"

namespace vit::cuda {

/// An item's place is the number of smaller hashes. No two of a sample are equal.
struct ShuffledPlaces {
  std::int32_t* places;
  Index count;
  DropoutMask mask;

  VIT_DEVICE void operator()(Index item) const {
    const RandomKey key = mask_of_sample(mask, item / count).key;
    const std::uint32_t own = key.word(static_cast<std::uint32_t>(item % count));
    std::int32_t smaller = 0;
    for (std::uint32_t other = 0; other < count; ++other) smaller += key.word(other) < own ? 1 : 0;
    places[item] = smaller;
  }
};

inline Tensor shuffled_places(const Tensor& batch, Index count, const DropoutMask& mask) {
  Tensor places = Tensor::empty({batch.dim(0), count}, DType::i32, batch.device());
  for_each(places.size(), ShuffledPlaces{elements<std::int32_t>(places), count, mask});
  return places;
}

/// A thread takes V elements of `all`, either way.
template <class T, int V>
struct MoveSubset {
  T* all;
  T* kept;
  const std::int32_t* places;
  bool gathers;
  Index prefix;
  Index all_tokens;
  Index kept_tokens;
  Index width;

  VIT_DEVICE void operator()(Index item) const {
    const Index at = item * V;
    const Index sample = at / width / all_tokens;
    const Index token = at / width % all_tokens;
    const Index place =
        token < prefix ? token : prefix + places[sample * (all_tokens - prefix) + token - prefix];
    if (place >= kept_tokens) {
      if (!gathers) store(all + at, Floats<V>{});
      return;
    }
    T* in_kept = kept + (sample * kept_tokens + place) * width + at % width;
    store(gathers ? in_kept : all + at, load<V>(gathers ? all + at : in_kept));
  }
};

inline void move_subset(const Tensor& all, const Tensor& kept, const TokenSubset& subset,
                        bool gathers) {
  with_vectors(all, is_vectorizable(all.dim(2), all, kept), [&]<class T, int V>() {
    for_each(all.size() / V, MoveSubset<T, V>{elements<T>(all), elements<T>(kept),
                                              elements<std::int32_t>(subset.places), gathers,
                                              subset.prefix, all.dim(1), kept.dim(1), all.dim(2)});
  });
}

inline Tensor gather_tokens(const Tensor& x, const TokenSubset& subset) {
  Tensor y = x.empty_like(x.shape().with(1, subset.tokens()));
  move_subset(x, y, subset, true);
  return y;
}

inline Tensor scatter_tokens(const Tensor& y, const TokenSubset& subset) {
  Tensor x = y.empty_like(y.shape().with(1, subset.all_tokens()));
  move_subset(x, y, subset, false);
  return x;
}

inline void add_token_subset_ops(Backend& ops) {
  ops.shuffled_places = shuffled_places;
  ops.gather_tokens = gather_tokens;
  ops.scatter_tokens = scatter_tokens;
}

}  // namespace vit::cuda
