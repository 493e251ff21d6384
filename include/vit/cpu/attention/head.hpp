#pragma once

#include "vit/core/op_types.hpp"
#include "vit/cpu/gemm/tile.hpp"
#include "vit/cpu/math.hpp"

namespace vit::cpu {

struct AttentionSizes {
  AttentionSizes(const QkvViews& qkv, const AttentionOptions& options)
      : batch(qkv.batch()),
        heads(options.heads),
        queries(qkv.queries()),
        keys(qkv.keys()),
        head_size(qkv.width / heads),
        scale(options.scale_for(head_size)),
        causal(options.causal) {}

  Index batch;
  Index heads;
  Index queries;
  Index keys;
  Index head_size;
  float scale;  ///< of the scores
  bool causal;

  /// The FLOPs of one head's Q Kᵀ.
  Index matmul_cost() const { return 2 * queries * keys * head_size; }
};

/// One head's Q, K and V, or their gradients: a row a token.
template <class T>
struct Qkv {
  MatrixOf<T> q;
  MatrixOf<T> k;
  MatrixOf<T> v;
};

/// Finds each head's columns in the views.
template <class T>
class HeadColumns {
 public:
  HeadColumns(const QkvViews& qkv, const AttentionSizes& sizes)
      : sizes_(sizes), all_{matrix(qkv.q), matrix(qkv.k), matrix(qkv.v)} {}

  Qkv<T> of(Index sample, Index head) const {
    const Index column = head * sizes_.head_size;
    return {all_.q.from(sample * sizes_.queries, column), all_.k.from(sample * sizes_.keys, column),
            all_.v.from(sample * sizes_.keys, column)};
  }

 private:
  static MatrixOf<T> matrix(const ColumnView& x) { return as_matrix<T>(x.tensor).from(0, x.first); }

  AttentionSizes sizes_;
  Qkv<T> all_;
};

/// Everything about one head of one sample.
template <class T>
struct Head {
  Qkv<T> in;
  MatrixOf<T> y;  ///< the output in forward, and its gradient in backward
  float* log_sum_exp;
  const float* key_bias;  ///< may be null
  bool drops;
  SampleMask mask;
  Index first_element;  ///< of the head's weights in the mask
};

/// Hands out the pieces of one pooled buffer, each starting on a cache line.
class Scratch {
 public:
  explicit Scratch(Index floats) : buffer_(Tensor::empty({floats})), next_(buffer_.data()) {}

  static Index size_of(Index rows, Index columns) {
    return round_up(rows * round_up(columns, kLanes), kFloatsALine);
  }

  Matrix take(Index rows, Index columns) {
    return {std::exchange(next_, next_ + size_of(rows, columns)), round_up(columns, kLanes)};
  }

 private:
  Tensor buffer_;
  float* next_;
};

}  // namespace vit::cpu
