#pragma once

#include <cmath>

#include "vit/core/op_types.hpp"
#include "vit/cpu/math.hpp"
#include "vit/cpu/product_tile.hpp"

namespace vit::cpu {

struct AttentionSizes {
  AttentionSizes(const Projections& qkv, Index head_count)
      : batch(qkv.queries.dim(0)),
        heads(head_count),
        queries(qkv.queries.dim(1)),
        keys(qkv.keys_values.dim(1)),
        head_size(qkv.width() / heads),
        scale(1 / std::sqrt(static_cast<float>(head_size))) {}

  Index batch;
  Index heads;
  Index queries;
  Index keys;
  Index head_size;
  float scale;  ///< of the scores

  /// Of one head's product of queries and keys.
  Index product_cost() const { return 2 * queries * keys * head_size; }
};

/// One head's Q, K and V, or their gradients: a row a token.
struct Qkv {
  Matrix q;
  Matrix k;
  Matrix v;
};

/// Finds each head's columns in the projections.
class HeadColumns {
 public:
  HeadColumns(const Projections& qkv, const AttentionSizes& sizes) : sizes_(sizes) {
    const Matrix keys_values = as_matrix(qkv.keys_values);
    const Index last = keys_values.row_stride - qkv.width();
    all_ = {as_matrix(qkv.queries), keys_values.from(0, last - qkv.width()),
            keys_values.from(0, last)};
  }

  Qkv of(Index sample, Index head) const {
    const Index column = head * sizes_.head_size;
    return {all_.q.from(sample * sizes_.queries, column), all_.k.from(sample * sizes_.keys, column),
            all_.v.from(sample * sizes_.keys, column)};
  }

 private:
  AttentionSizes sizes_;
  Qkv all_;
};

/// Everything about one head of one sample.
struct Head {
  Qkv in;
  Matrix y;  ///< the output in forward, and its gradient in backward
  float* log_sum_exp;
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
