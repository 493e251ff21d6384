/// The ops that move data between images, patches and tokens.
#pragma once

#include "vit/cpu/elementwise.hpp"

namespace vit::cpu {
namespace detail {

/// Calls `visit(offset in the images, offset in the patches)` for each row of pixels of each patch.
template <class Visit>
void for_each_patch_row(const Shape& images, Index patch, const Visit& visit) {
  const Index channels = images[1];
  const Index height = images[2];
  const Index width = images[3];
  const Index strips = height / patch;  // of an image, each a row of patches
  const Index covered = width / patch * patch;
  parallel_for(images[0] * strips, kPassCost * channels * patch * width, [=](Range own) {
    Index in_patches = own.begin * channels * patch * covered;
    for (Index strip = own.begin; strip < own.end; ++strip) {
      const Index corner = (strip / strips * channels * height + strip % strips * patch) * width;
      for (Index left = 0; left < covered; left += patch) {
        for (Index channel = 0; channel < channels; ++channel) {
          Index in_images = corner + channel * height * width + left;
          for (Index y = 0; y < patch; ++y, in_images += width, in_patches += patch)
            visit(in_images, in_patches);
        }
      }
    }
  });
}

/// A tensor as one row a sample.
template <class T = float>
MatrixOf<T> by_sample(const Tensor& x) {
  return {elements<T>(x), x.size() / x.dim(0)};
}

/// Calls `body(sample)`, which passes over `elements` elements.
template <class Body>
void for_each_sample(Index batch, Index elements, const Body& body) {
  parallel_for(batch, kPassCost * elements, [&](Range samples) {
    for (Index sample = samples.begin; sample < samples.end; ++sample) body(sample);
  });
}

}  // namespace detail

inline Tensor patchify(const Tensor& images, Index patch) {
  Tensor patches = images.empty_like(patches_shape(images.shape(), patch));
  detail::for_each_patch_row(
      images.shape(), patch,
      [to = patches.data(), from = images.data(), patch](Index pixel, Index element) {
        copy(to + element, from + pixel, patch);
      });
  return patches;
}

inline Tensor unpatchify(const Tensor& patches, const Shape& shape, Index patch) {
  Tensor images = patches.empty_like(shape);
  if (images.size() > patches.size()) images.zero();  // for the edges that no patch covers
  detail::for_each_patch_row(
      shape, patch, [to = images.data(), from = patches.data(), patch](Index pixel, Index element) {
        copy(to + pixel, from + element, patch);
      });
  return images;
}

inline Tensor embed_tokens(const Tensor& patches, const Tensor& prefix, const Tensor& positions) {
  const Index start = prefix.size();
  Tensor tokens =
      patches.empty_like(patches.shape().with(1, start / patches.dim(2) + patches.dim(1)));
  const Matrix x = detail::by_sample(patches);
  const Matrix y = detail::by_sample(tokens);
  const float* first = data_or_null(prefix);
  const float* table = data_or_null(positions);
  const auto place = [&](Index sample, Index at, const float* from, Index count) {
    if (table == nullptr) return copy(y.row(sample) + at, from, count);
    transform(y.row(sample) + at, count, std::plus{}, from, table + at);
  };
  // Threads share a single image by rows, as they do in the ops before and after.
  const Index bands = std::max<Index>(
      parallel_parts(count_rows(tokens), kPassCost * tokens.dim(2)) / tokens.dim(0), 1);
  detail::for_each_sample(tokens.dim(0) * bands, y.row_stride / bands, [&](Index item) {
    const Index sample = item / bands;
    const Range own = Range{0, x.row_stride}.piece(item % bands, bands);
    if (item % bands == 0) place(sample, 0, first, start);
    place(sample, start + own.begin, x.row(sample) + own.begin, own.size());
  });
  return tokens;
}

inline Tensor embed_tokens_backward(const Tensor& dy, Index prefix_tokens,
                                    const Tensor& prefix_gradient,
                                    const Tensor& positions_gradient) {
  const Index batch = dy.dim(0);
  const Index start = prefix_tokens * dy.dim(2);
  const Matrix from = detail::by_sample(dy);
  if (prefix_gradient.defined()) add_column_sums(prefix_gradient.data(), from, batch, start);
  if (positions_gradient.defined()) {
    parallel_add_column_sums(positions_gradient.data(), from, batch, from.row_stride);
  }
  Tensor dx = dy.empty_like(dy.shape().with(1, dy.dim(1) - prefix_tokens));
  const Matrix to = detail::by_sample(dx);
  detail::for_each_sample(batch, to.row_stride, [&](Index sample) {
    copy(to.row(sample), from.row(sample) + start, to.row_stride);
  });
  return dx;
}

inline Tensor mean_tokens(const Tensor& x, const TokenMean& mean) {
  const Index width = x.dim(2);
  const Index count = x.dim(1) - mean.first;
  Tensor pooled = Tensor::zeros(mean.output(x.shape()));
  const Matrix y = as_matrix(pooled);
  detail::for_each_sample(x.dim(0), count * width, [&](Index sample) {
    const Matrix tokens = as_matrix(x).from(sample * x.dim(1), 0);
    if (mean.after_class_token) copy(y.row(sample), tokens.row(0), width);
    float* sum = y.row(sample + 1) - width;
    add_column_sums(sum, tokens.from(mean.first, 0), count, width);
    transform(
        sum, width, [&](Vec total) { return total / static_cast<float>(count); }, sum);
  });
  return pooled;
}

inline Tensor mean_tokens_backward(const Tensor& dy, const Shape& x, const TokenMean& mean) {
  const Index width = x[2];
  const float share = 1 / static_cast<float>(x[1] - mean.first);
  Tensor dx = dy.empty_like(x);
  const Matrix from = as_matrix(dy);
  detail::for_each_sample(x[0], x[1] * width, [&](Index sample) {
    const Matrix tokens = as_matrix(dx).from(sample * x[1], 0);
    std::fill_n(tokens.data, mean.first * width, 0.0F);
    if (mean.after_class_token) copy(tokens.row(0), from.row(sample), width);
    for (Index token = mean.first; token < x[1]; ++token)
      transform(
          tokens.row(token), width, [share](Vec d) { return d * share; },
          from.row(sample + 1) - width);
  });
  return dx;
}

inline Tensor first_tokens(const Tensor& x, Index count) {
  Tensor first = x.empty_like(x.shape().with(1, count));
  with_type(x.dtype(), [&]<class T>() {
    const auto from = detail::by_sample<T>(x);
    const auto to = detail::by_sample<T>(first);
    detail::for_each_sample(x.dim(0), to.row_stride, [&](Index sample) {
      copy(to.row(sample), from.row(sample), to.row_stride);
    });
  });
  return first;
}

inline void add_to_first_tokens(const Tensor& x, const Tensor& first) {
  with_type(x.dtype(), [&]<class T>() {
    const auto to = detail::by_sample<T>(x);
    const auto from = detail::by_sample<T>(first);
    detail::for_each_sample(x.dim(0), from.row_stride, [&](Index sample) {
      transform(to.row(sample), from.row_stride, std::plus{}, to.row(sample), from.row(sample));
    });
  });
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

}  // namespace vit::cpu
