/// The ops that move data between images, patches and tokens.
#pragma once

#include <numeric>

#include "kernels/reduce.cuh"
#include "vit/core/backend.hpp"

namespace vit::cuda {

template <class T, int V>
struct MovePatches {
  T* images;
  T* patches;
  bool to_patches;
  int channels;
  int height;
  int width;
  int patch;

  VIT_DEVICE void operator()(Index item) const {
    const Index at = item * V;  // in the images
    const auto x = static_cast<int>(at % width);
    const Index line = at / width;
    const auto y = static_cast<int>(line % height);
    if (x >= width / patch * patch || y >= height / patch * patch) {  // no patch covers this edge
      if (!to_patches) store(images + at, Floats<V>{});
      return;
    }
    const Index plane = line / height;
    const Index square =
        (plane / channels * (height / patch) + y / patch) * (width / patch) + x / patch;
    T* in_patches =
        patches + ((square * channels + plane % channels) * patch + y % patch) * patch + x % patch;
    store(to_patches ? in_patches : images + at, load<V>(to_patches ? images + at : in_patches));
  }
};

inline void move_patches(const Tensor& images, const Tensor& patches, Index patch,
                         bool to_patches) {
  const auto size = [&](int axis) { return static_cast<int>(images.dim(axis)); };
  with_vectors(images, is_vectorizable(std::gcd(patch, images.dim(3)), images, patches),
               [&]<class T, int V>() {
                 for_each(images.size() / V,
                          MovePatches<T, V>{elements<T>(images), elements<T>(patches), to_patches,
                                            size(1), size(2), size(3), static_cast<int>(patch)});
               });
}

template <class T, int V>
struct EmbedTokens {
  T* tokens;
  const T* patches;
  const float* prefix;
  const float* positions;
  Index prefix_size;
  Index sample_size;  // of the tokens

  VIT_DEVICE void operator()(Index item) const {
    const Index at = item * V;
    const Index in_sample = at % sample_size;
    const Floats<V> token = in_sample < prefix_size
                                ? load<V>(prefix + in_sample)
                                : load<V>(patches + at - (at / sample_size + 1) * prefix_size);
    store(tokens + at, positions != nullptr ? token + load<V>(positions + in_sample) : token);
  }
};

inline Tensor embed_tokens(const Tensor& patches, const Tensor& prefix, const Tensor& positions) {
  const Index count = prefix.size() / patches.dim(2) + patches.dim(1);
  Tensor tokens = patches.empty_like(patches.shape().with(1, count));
  with_vectors(
      patches, is_vectorizable(patches.dim(2), patches, prefix, positions), [&]<class T, int V>() {
        for_each(tokens.size() / V,
                 EmbedTokens<T, V>{elements<T>(tokens), elements<T>(patches), elements(prefix),
                                   elements(positions), prefix.size(), count * patches.dim(2)});
      });
  return tokens;
}

/// Between a run of each sample's tokens in `whole`, and `part`, which holds those alone.
template <class T, int V>
struct MoveTokens {
  T* whole;  // at the run's start
  T* part;
  bool add_to_whole;
  Index whole_size;  // of one sample
  Index part_size;

  VIT_DEVICE void operator()(Index item) const {
    const Index at = item * V;
    T* in_whole = whole + at / part_size * whole_size + at % part_size;
    if (add_to_whole) return store(in_whole, load<V>(in_whole) + load<V>(part + at));
    store(part + at, load<V>(in_whole));
  }
};

inline void move_tokens(const Tensor& whole, const Tensor& part, Index first_token,
                        bool add_to_whole) {
  const Index width = whole.dim(2);
  with_vectors(whole, is_vectorizable(width, whole, part), [&]<class T, int V>() {
    for_each(part.size() / V,
             MoveTokens<T, V>{elements<T>(whole) + first_token * width, elements<T>(part),
                              add_to_whole, whole.dim(1) * width, part.dim(1) * width});
  });
}

inline Tensor take_tokens(const Tensor& x, Index first, Index count) {
  Tensor part = x.empty_like(x.shape().with(1, count));
  move_tokens(x, part, first, false);
  return part;
}

inline Tensor embed_tokens_backward(const Tensor& dy, Index prefix_tokens,
                                    const Tensor& prefix_gradient,
                                    const Tensor& positions_gradient) {
  const Index sample_size = dy.dim(1) * dy.dim(2);
  add_column_sums(prefix_gradient, dy, sample_size);
  add_column_sums(positions_gradient, dy, sample_size);
  return take_tokens(dy, prefix_tokens, dy.dim(1) - prefix_tokens);
}

/// A thread takes one column of one sample, either way.
template <class T, bool kBackward>
struct MeanTokens {
  T* tokens;
  T* pooled;
  Index count;  // of a sample's tokens
  Index width;
  TokenMean mean;

  VIT_DEVICE void operator()(Index item) const {
    T* column = tokens + item / width * count * width + item % width;
    T* first = pooled + item + (mean.after_class_token ? item / width * width : 0);
    T* average = first + (mean.after_class_token ? width : 0);
    const Floats<1> share{1 / static_cast<float>(count - mean.first)};
    if constexpr (kBackward) {
      for (Index token = 0; token < count; ++token)
        store(column + token * width, token < mean.first ? Floats<1>{} : load<1>(average) * share);
      if (mean.after_class_token) *column = *first;
    } else {
      Floats<1> sum{};
      for (Index token = mean.first; token < count; ++token)
        sum = sum + load<1>(column + token * width);
      store(average, sum * share);
      if (mean.after_class_token) *first = *column;
    }
  }
};

template <bool kBackward>
void run_mean_tokens(const Tensor& tokens, const Tensor& pooled, const TokenMean& mean) {
  with_type(tokens, [&]<class T>() {
    for_each(tokens.dim(0) * tokens.dim(2),
             MeanTokens<T, kBackward>{elements<T>(tokens), elements<T>(pooled), tokens.dim(1),
                                      tokens.dim(2), mean});
  });
}

inline Tensor mean_tokens(const Tensor& x, const TokenMean& mean) {
  Tensor pooled = x.empty_like(mean.output(x.shape()));
  run_mean_tokens<false>(x, pooled, mean);
  return pooled;
}

inline Tensor mean_tokens_backward(const Tensor& dy, const Shape& x, const TokenMean& mean) {
  Tensor dx = dy.empty_like(x);
  run_mean_tokens<true>(dx, dy, mean);
  return dx;
}

inline Tensor patchify(const Tensor& images, Index patch) {
  Tensor patches = images.empty_like(patches_shape(images.shape(), patch));
  move_patches(images, patches, patch, true);
  return patches;
}

inline Tensor unpatchify(const Tensor& patches, const Shape& shape, Index patch) {
  Tensor images = patches.empty_like(shape);
  move_patches(images, patches, patch, false);
  return images;
}

inline Tensor first_tokens(const Tensor& x, Index count) { return take_tokens(x, 0, count); }

inline void add_to_first_tokens(const Tensor& x, const Tensor& first) {
  SideStreams::join_all();
  move_tokens(x, first, 0, true);
}

inline void add_tokens_ops(Backend& ops) {
  ops.patchify = patchify;
  ops.unpatchify = unpatchify;
  ops.embed_tokens = embed_tokens;
  ops.embed_tokens_backward = embed_tokens_backward;
  ops.mean_tokens = mean_tokens;
  ops.mean_tokens_backward = mean_tokens_backward;
  ops.first_tokens = first_tokens;
  ops.add_to_first_tokens = add_to_first_tokens;
}

}  // namespace vit::cuda
