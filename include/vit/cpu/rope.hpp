/// Rotary position embedding. Threads share the tokens, as they do in the GEMM before it.
#pragma once

#include "vit/cpu/elementwise.hpp"

namespace vit::cpu {
namespace detail {

/// One token's rotation, which is the same in all its heads.
class Rotation {
 public:
  explicit Rotation(const Rope& rope)
      : table_(as_matrix(rope.table)),
        head_size_(table_.row_stride),
        interleaved_(rope.interleaved),
        direction_(rope.inverse ? -1 : 1),
        scratch_(Tensor::empty({2, head_size_})) {}

  void set_position(Index position) {
    const Index half = head_size_ / 2;
    const float* angles = table_.row(position);
    cosines_ = angles;
    sines_ = angles + half;
    if (!interleaved_) return;
    float* cosines = scratch_.data();
    float* sines = cosines + head_size_;
    for (Index pair = 0; pair < half; ++pair) {
      const float cosine = angles[pair];
      const float sine = angles[half + pair];
      cosines[2 * pair] = cosines[2 * pair + 1] = cosine;
      sines[2 * pair] = -sine;
      sines[2 * pair + 1] = sine;
    }
    cosines_ = cosines;
    sines_ = sines;
  }

  /// Turns the heads in `width` elements.
  template <class T>
  void apply(T* x, Index width) const {
    const Index size = head_size_;
    const float* cosines = cosines_;
    const float* sines = sines_;
    const Vec direction = direction_;
    if (interleaved_) {
      for_each_vec(size, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
        const Vec cosine = load(cosines + i, lanes);
        const Vec sine = load(sines + i, lanes) * direction;
        for (Index at = i; at < width; at += size) {
          const Vec pairs = load(x + at, lanes);
          store(x + at, fma(swap_lanes<1>(pairs), sine, pairs * cosine), lanes);
        }
      });
      return;
    }
    for_each_vec(size / 2, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
      const Vec cosine = load(cosines + i, lanes);
      const Vec sine = load(sines + i, lanes) * direction;
      for (Index at = i; at < width; at += size) {
        const Vec a = load(x + at, lanes);
        const Vec b = load(x + at + size / 2, lanes);
        store(x + at, a * cosine - b * sine, lanes);
        store(x + at + size / 2, fma(a, sine, b * cosine), lanes);
      }
    });
  }

 private:
  Matrix table_;
  Index head_size_;
  bool interleaved_;
  float direction_;
  Tensor scratch_;  // for interleaved pairs: a cosine and a signed sine for each element
  const float* cosines_ = nullptr;
  const float* sines_ = nullptr;
};

}  // namespace detail

inline void rope(const QkvViews& qkv, const Rope& angles) {
  const Index queries = qkv.queries();
  const Index tokens = qkv.keys();
  parallel_for(qkv.batch() * tokens, 2 * kPassCost * qkv.width, [&](Range rows) {
    detail::Rotation rotation(angles);
    with_type(qkv.k.tensor.dtype(), [&]<class T>() {
      const MatrixOf<T> q = as_matrix<T>(qkv.q.tensor).from(0, qkv.q.first);
      const MatrixOf<T> k = as_matrix<T>(qkv.k.tensor).from(0, qkv.k.first);
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Index token = row % tokens;
        if (token < angles.prefix) continue;
        rotation.set_position(token - angles.prefix);
        if (token < queries) rotation.apply(q.row(row / tokens * queries + token), qkv.width);
        rotation.apply(k.row(row), qkv.width);
      }
    });
  });
}

inline void add_rope_ops(Backend& ops) { ops.rope = rope; }

}  // namespace vit::cpu
