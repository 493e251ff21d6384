/// The ops that move data between images, patches and tokens.
#pragma once

#include "kernels/reduce.cuh"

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
  with_vectors(images, is_vectorizable(patch, images, patches), [&]<class T, int V>() {
    for_each(images.size() / V,
             MovePatches<T, V>{elements<T>(images), elements<T>(patches), to_patches, size(1),
                               size(2), size(3), static_cast<int>(patch)});
  });
}

template <class T, int V>
struct EmbedTokens {
  T* tokens;
  const T* patches;
  const float* class_token;
  const float* positions;
  Index width;
  Index sample_size;  // of the tokens

  VIT_DEVICE void operator()(Index item) const {
    const Index at = item * V;
    const Index in_sample = at % sample_size;
    const Floats<V> token = in_sample < width
                                ? load<V>(class_token + in_sample)
                                : load<V>(patches + at - (at / sample_size + 1) * width);
    store(tokens + at, token + load<V>(positions + in_sample));
  }
};

inline Tensor embed_tokens(const Tensor& patches, const Tensor& class_token,
                           const Tensor& positions) {
  Tensor tokens = patches.empty_like(patches.shape().with(1, patches.dim(1) + 1));
  with_vectors(
      patches, is_vectorizable(patches.dim(2), patches, class_token, positions),
      [&]<class T, int V>() {
        for_each(tokens.size() / V,
                 EmbedTokens<T, V>{elements<T>(tokens), elements<T>(patches), elements(class_token),
                                   elements(positions), patches.dim(2), positions.size()});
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

inline Tensor embed_tokens_backward(const Tensor& dy, const Tensor& class_token_gradient,
                                    const Tensor& positions_gradient) {
  const Index sample_size = dy.dim(1) * dy.dim(2);
  add_column_sums(class_token_gradient, dy, dy.dim(0), sample_size);
  add_column_sums(positions_gradient, dy, dy.dim(0), sample_size);
  return take_tokens(dy, 1, dy.dim(1) - 1);
}

}  // namespace vit::cuda
