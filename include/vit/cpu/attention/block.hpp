/// Attention for a block of queries against all keys. The scores are held transposed,
/// [keys, queries], so a query is a lane and the softmax needs no sum across lanes.
/// T is the type of the GEMMs' operands. The scores, the softmax and all sums are fp32.
#pragma once

#include <limits>

#include "vit/cpu/attention/head.hpp"
#include "vit/cpu/gemm/words.hpp"

namespace vit::cpu {

template <class T>
class BlockAttention {
 public:
  static constexpr Index kMostQueries = kPanelWidth;

  explicit BlockAttention(const AttentionSizes& sizes)
      : n_(sizes.keys),
        d_(sizes.head_size),
        all_queries_(sizes.queries),
        scale_(sizes.scale),
        causal_(sizes.causal),
        scratch_((kRounds ? 4 : 3) * Scratch::size_of(n_, kMostQueries) +
                 Scratch::size_of(d_, kMostQueries) + (kRounds ? 5 : 2) * Scratch::size_of(n_, d_) +
                 3 * Scratch::size_of(kMostQueries, d_)) {}

  /// Call one of these once a head, before its blocks.
  void begin_forward(const Head<T>& head) {
    k_ = as_a(head.in.k, n_, k_copy_);
    v_ = as_b(head.in.v, n_, v_copy_);
  }
  void begin_backward(const Head<T>& head) {
    k_ = as_a(head.in.k, n_, k_copy_);
    v_ = as_a(head.in.v, n_, v_copy_);
    k_as_b_ = kRounds ? as_b(head.in.k, n_, second_k_copy_) : k_;
  }

  /// The next head's K and V are fetched while this one's first block is computed.
  void look_ahead(const Qkv<T>& next) {
    const Index steps = ceil_div(n_, detail::tile_rows<DotOf<T>>(kPanelVecs));
    next_k_ = {next.k, n_, d_, steps};
    next_v_ = {next.v, n_, d_, steps};
  }

  void forward(const Head<T>& head, Range queries) {
    const Index count = queries.size();
    const Matrix p = dot_products(k_, head.in.q.from(queries.begin, 0), count, scores_, &next_k_);
    for (Index key = 0; head.key_bias != nullptr && key < n_; ++key) {
      const Vec bias = head.key_bias[key] / scale_;
      transform(
          p.row(key), p.row_stride, [&](Vec score) { return score + bias; }, p.row(key));
    }
    for (Index key = queries.begin + 1; causal_ && key < n_; ++key) {
      const Index earlier_queries = std::min(key - queries.begin, count);
      std::fill_n(p.row(key), earlier_queries, -std::numeric_limits<float>::infinity());
    }
    float inverse_totals[kMostQueries];  // the output has fewer elements to divide than the weights
    for_each_vec(count, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
      const Vec shift = column_max(p.from(0, i)) * -(scale_ * kLog2E);
      const Vec total = head.drops
                            ? exponentiate<true>(head, p.from(0, i), shift, queries.begin + i)
                            : exponentiate<false>(head, p.from(0, i), shift, queries.begin + i);
      store(head.log_sum_exp + queries.begin + i, log(total) * kLog2E - shift, lanes);
      store(inverse_totals + i, 1.0F / total);
    });
    const MatrixOf<T> y = head.y.from(queries.begin, 0);
    const Matrix sums = sums_for(y, query_sums_);
    multiply({count, d_, n_, p.transposed(), v_, sums, {}, &next_v_});
    for (Index query = 0; query < count; ++query)
      transform(
          y.row(query), d_, [&](Vec sum) { return sum * inverse_totals[query]; }, sums.row(query));
  }

  /// Writes the queries' rows of dQ. dK and dV are complete after the head's last block.
  void backward(const Head<T>& head, Range queries, const Qkv<T>& gradients) {
    const Index count = queries.size();
    const MatrixOf<T> q = head.in.q.from(queries.begin, 0);
    const MatrixOf<T> dy = head.y.from(queries.begin, 0);
    const Matrix p = dot_products(k_, q, count, scores_, &next_k_);
    const Matrix ds =
        dot_products(v_, dy, count, score_gradients_, &next_v_);  // dP, until it becomes dS
    for_each_vec(count, [&](Index i, auto lanes) VIT_INLINE_LAMBDA {
      const Vec shift = 0.0F - load(head.log_sum_exp + queries.begin + i, lanes);
      head.drops
          ? softmax_backward<true>(head, p.from(0, i), ds.from(0, i), shift, queries.begin + i)
          : softmax_backward<false>(head, p.from(0, i), ds.from(0, i), shift, queries.begin + i);
    });

    const bool first = queries.begin == 0;
    const Matrix dv = sums_for(gradients.v, dv_sums_);
    const Matrix dk = sums_for(gradients.k, dk_sums_);
    const Matrix dq = sums_for(gradients.q.from(queries.begin, 0), query_sums_);
    multiply({n_, d_, count, scores_as_a(p, count), as_b(dy, count, dy_copy_), dv,
              first ? Matrix{} : dv});
    multiply({n_, d_, count, scores_as_a(ds, count), as_b(q, count, q_copy_), dk,
              first ? Matrix{} : dk});
    if constexpr (kRounds) pack_b_words(ds, ds, n_, count);
    multiply({count, d_, n_, ds.transposed(), k_as_b_, dq});
    if constexpr (kRounds) {
      copy_rows(gradients.q.from(queries.begin, 0), dq, count, d_);
      if (queries.end < all_queries_) return;
      copy_rows(gradients.k, dk, n_, d_);
      copy_rows(gradients.v, dv, n_, d_);
    }
  }

 private:
  static constexpr bool kRounds = std::is_same_v<T, Bf16>;

  /// `p` with K in elements, and operands in words.
  static void multiply(Gemm p) {
    p.k_size = ceil_div(p.k_size, DotOf<T>::kPerWord);
    if (p.ahead != nullptr && p.ahead->is_done()) p.ahead = nullptr;
    multiply_in_cache<DotOf<T>>(p);
  }

  /// A head's rows as the operand of a GEMM whose K is the head size. In fp32 they stay where they
  /// are, if they are whole registers and few enough to stay in cache there.
  Matrix as_a(MatrixOf<T> rows, Index count, Matrix copy) const {
    if constexpr (kRounds) {
      return pack_a_words({copy.data, round_up(ceil_div(d_, 2), kLanes)}, rows, count, d_);
    } else {
      const bool in_place = d_ % kLanes == 0 && rows.row_stride * n_ <= 16384;
      return in_place ? rows : pack(copy, rows, count, d_);
    }
  }

  /// The same where K runs over the rows.
  Matrix as_b(MatrixOf<T> rows, Index count, Matrix copy) const {
    return kRounds ? pack_b(copy, rows, count, d_) : as_a(rows, count, copy);
  }

  static Matrix pack_b(Matrix to, MatrixOf<T> from, Index k_size, Index columns) {
    if constexpr (kRounds) {
      return pack_b_words(to, from, k_size, columns);
    } else {
      return pack(to, from, k_size, columns);
    }
  }

  Matrix scores_as_a(Matrix scores, Index count) const {
    if constexpr (kRounds)
      return pack_a_words({rounded_scores_, kMostQueries / 2}, scores, n_, count);
    return scores;
  }

  /// Where a GEMM sums what goes to `result`.
  static Matrix sums_for(MatrixOf<T> result, [[maybe_unused]] Matrix scratch) {
    if constexpr (kRounds) {
      return scratch;
    } else {
      return result;
    }
  }

  /// [keys, queries]: each row of `keys` times each of `count` rows of `queries`. Padding is zero.
  Matrix dot_products(Matrix keys, MatrixOf<T> queries, Index count, float* buffer,
                      Lookahead* ahead) const {
    const Index padded = round_up(count, kLanes);
    const Matrix out{buffer, padded};
    multiply({n_,
              padded,
              d_,
              keys,
              pack_b({transposed_, padded}, queries.transposed(), d_, count),
              out,
              {},
              ahead});
    return out;
  }

  VIT_ALWAYS_INLINE Vec column_max(Matrix column) const {
    Vec largest[4];
    VIT_UNROLL for (Vec& each : largest) each = load(column.data);
    Index key = 0;
    for (; key + 4 <= n_; key += 4) {
      VIT_UNROLL for (int i = 0; i < 4; ++i) largest[i] =
          max(largest[i], load(column.row(key + i)));
    }
    for (; key < n_; ++key) largest[0] = max(largest[0], load(column.row(key)));
    return max(max(largest[0], largest[1]), max(largest[2], largest[3]));
  }

  static VIT_ALWAYS_INLINE Vec power(Vec x) { return kRounds ? rough_exp2(x) : exp2(x); }

  /// Turns a register's width of scores, in place, into the softmax's numerators as words along the
  /// keys. Returns their sum before dropout.
  template <bool kDrops>
  VIT_ALWAYS_INLINE Vec exponentiate(const Head<T>& head, Matrix column, Vec shift,
                                     Index query) const {
    const Vec to_base_two = scale_ * kLog2E;
    const Index keys = n_;
    Vec total = 0.0F;
    const auto numerator = [&](Index key) VIT_INLINE_LAMBDA {
      const Vec value = power(fma(load(column.row(key)), to_base_two, shift));
      total += value;
      return kDrops ? value * kept(head, key, query) : value;
    };
    if constexpr (kRounds) {
      for (Index key = 0; key + 1 < keys; key += 2) {
        const Vec even = numerator(key);
        store(column.row(key / 2), interleave_as_bf16(even, numerator(key + 1)));
      }
      if (keys % 2 != 0) store(column.row(keys / 2), interleave_as_bf16(numerator(keys - 1), 0.0F));
    } else {
      for (Index key = 0; key < keys; ++key) store(column.row(key), numerator(key));
    }
    return total;
  }

  /// From the scores and dP to P and dS = P · (dP - Σ P dP) · scale, with the sum over the keys.
  template <bool kDrops>
  VIT_ALWAYS_INLINE void softmax_backward(const Head<T>& head, Matrix p, Matrix ds, Vec shift,
                                          Index query) const {
    const Vec scale = scale_;
    const Vec to_base_two = scale_ * kLog2E;
    const Index keys = n_;
    Vec expected = 0.0F;
    for (Index key = 0; key < keys; ++key) {
      const Vec weight = power(fma(load(p.row(key)), to_base_two, shift));
      Vec dp = load(ds.row(key));
      if constexpr (kDrops) {
        const Vec factor = kept(head, key, query);
        store(factors_ + key * kLanes, factor);
        store(ds.row(key), dp = dp * factor);
      }
      store(p.row(key), weight);
      expected += weight * dp;
    }
    for (Index key = 0; key < keys; ++key) {
      const Vec weight = load(p.row(key));
      store(ds.row(key), weight * scale * (load(ds.row(key)) - expected));
      if constexpr (kDrops) store(p.row(key), weight * load(factors_ + key * kLanes));
    }
  }

  VIT_ALWAYS_INLINE Vec kept(const Head<T>& head, Index key, Index first_query) const {
    return factors(head.mask, head.first_element + key * n_ + first_query);
  }

  Index n_;  // keys
  Index d_;  // the head size
  Index all_queries_;
  float scale_;
  bool causal_;
  Scratch scratch_;
  float* scores_ = scratch_.take(n_, kMostQueries).data;
  float* score_gradients_ = scratch_.take(n_, kMostQueries).data;
  float* factors_ = scratch_.take(n_, kLanes).data;
  float* transposed_ = scratch_.take(d_, kMostQueries).data;
  Matrix k_copy_ = scratch_.take(n_, d_);
  Matrix v_copy_ = scratch_.take(n_, d_);
  Matrix q_copy_ = scratch_.take(kMostQueries, d_);
  Matrix dy_copy_ = scratch_.take(kMostQueries, d_);
  // These are for bf16 alone.
  Matrix query_sums_ = scratch_.take(kMostQueries, d_);
  float* rounded_scores_ = scratch_.take(kRounds ? n_ : 0, kMostQueries).data;
  Matrix second_k_copy_ = scratch_.take(kRounds ? n_ : 0, d_);
  Matrix dk_sums_ = scratch_.take(kRounds ? n_ : 0, d_);
  Matrix dv_sums_ = scratch_.take(kRounds ? n_ : 0, d_);
  Matrix k_;
  Matrix v_;
  Matrix k_as_b_;
  Lookahead next_k_;
  Lookahead next_v_;
};

}  // namespace vit::cpu
