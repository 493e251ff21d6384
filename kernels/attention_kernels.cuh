/// Fused attention, with an online softmax and no Q×N matrix in memory. Work is skipped in steps of
/// 16 tokens, so 197 cost as much as 208. Backward is two kernels, one that owns queries and one
/// that owns keys: each recomputes the weights, and neither needs atomics.
#pragma once

#include "kernels/attention_head.cuh"

namespace vit::cuda {

template <class T>
struct Qkv {
  HeadRows<T> q;
  HeadRows<T> k;
  HeadRows<T> v;
};

template <class T, int kSize>
struct AttentionForward {
  using Ops = TileOps<T, kSize>;
  using Sizes = AttentionShape<T, kSize>;
  static constexpr int kThreads = Sizes::kWarps * kWarp;
  static constexpr int kSharedBytes = Sizes::shared_bytes(1);
  static constexpr int kTiles = Sizes::kChunkRows / kTileRows;

  AttentionProblem problem;
  Qkv<T> in;
  HeadRows<T> y;
  float* log_sum_exp;

  VIT_DEVICE void operator()() const {
    HeadBlock<T, kSize> block(problem, problem.queries);
    const auto own_q = block.fetch_own(in.q);
    Tile<kSize> sums;
    float largest[2] = {-kInfinity, -kInfinity};  // score so far, in base 2
    float total[2] = {0, 0};                      // this lane's share of the denominator

    block.stream(
        in.k, in.v, [&] { return Ops::hold(own_q); },
        [&](int first, auto k, auto v, const auto& q) {
          Tile<16> scores[kTiles];
          float raised[2] = {largest[0], largest[1]};
          VIT_DEVICE_UNROLL for (int t = 0; t < kTiles; ++t) {
            const int first_key = first + t * kTileRows;
            if (first_key >= problem.keys) break;
            scores[t] = Ops::dot_products(q, k.from(t * kTileRows));
            scores[t].for_each([&](float& score, int band, int column) {
              score =
                  first_key + column < problem.keys ? score * (problem.scale * kLog2E) : -kInfinity;
              raised[band] = fmaxf(raised[band], score);
            });
          }

          float shrink[2];
          VIT_DEVICE_UNROLL for (int band = 0; band < 2; ++band) {
            raised[band] = max_of_lanes<4>(raised[band]);
            shrink[band] = fast_exp2(largest[band] - raised[band]);
            largest[band] = raised[band];
            total[band] *= shrink[band];
          }
          sums.for_each([&](float& sum, int band, int) { sum *= shrink[band]; });

          VIT_DEVICE_UNROLL for (int t = 0; t < kTiles; ++t) {
            const int first_key = first + t * kTileRows;
            if (first_key >= problem.keys) break;
            scores[t].for_each([&](float& score, int band, int column) {
              const float weight = fast_exp2(score - largest[band]);
              total[band] += weight;
              score = weight * block.kept(block.row(band), first_key + column);
            });
            Ops::add_weighted(sums, scores[t], v.from(t * kTileRows));
          }
        });

    VIT_DEVICE_UNROLL for (int band = 0; band < 2; ++band) {
      total[band] = sum_of_lanes<4>(total[band]);
      if (lane_index() % 4 == 0 && block.row(band) < problem.queries) {
        log_sum_exp[block.query_at(block.row(band))] = largest[band] + log2f(total[band]);
      }
      total[band] = 1 / total[band];
    }
    sums.for_each([&](float& sum, int band, int) { sum *= total[band]; });
    block.write(y, sums);
  }
};

template <class T>
struct AttentionGradients {
  AttentionProblem problem;
  Qkv<T> in;
  HeadRows<T> y;
  HeadRows<T> dy;
  const float* log_sum_exp;
  float* expected;  // [B, heads, Q]: Σ P dP over the keys, which is dy · y
  Qkv<T> out;

  /// Turns a score into its weight P after dropout, and dP into dS = P · (dP - expected) · scale.
  VIT_DEVICE void differentiate(float& score, float& d_weight, float query_log_sum_exp,
                                float query_expected, float kept, bool real) const {
    const float weight = real ? fast_exp2(score * (problem.scale * kLog2E) - query_log_sum_exp) : 0;
    d_weight = weight * problem.scale * (d_weight * kept - query_expected);
    score = weight * kept;
  }
};

/// Two tiles of 16×16, element by element: `visit(a, b, band, column)`.
template <class Visit>
VIT_DEVICE void for_each_pair(Tile<16>& a, Tile<16>& b, const Visit& visit) {
  VIT_DEVICE_UNROLL for (int i = 0; i < 8; ++i) {
    visit(a.values[i / 4][i % 4], b.values[i / 4][i % 4], i % 4 / 2, a.column(i / 4, i % 2));
  }
}

template <class Held>
struct HeldPair {
  Held first;
  Held second;
};

/// dQ = dS · K. It also writes `expected`, for the kernel that follows.
template <class T, int kSize>
struct AttentionQueryGradients {
  using Ops = TileOps<T, kSize>;
  using Sizes = AttentionShape<T, kSize>;
  static constexpr int kThreads = Sizes::kWarps * kWarp;
  static constexpr int kSharedBytes = Sizes::shared_bytes(2);

  AttentionGradients<T> g;

  VIT_DEVICE void operator()() const {
    const AttentionProblem& problem = g.problem;
    HeadBlock<T, kSize> block(problem, problem.queries);
    const auto own_q = block.fetch_own(g.in.q);
    const auto own_dy = block.fetch_own(g.dy);

    float log_sum_exp[2] = {0, 0};
    float expected[2] = {0, 0};
    VIT_DEVICE_UNROLL for (int band = 0; band < 2; ++band) {
      const int query = block.row(band);
      const bool real = query < problem.queries;
      for (int i = lane_index() % 4; real && i < problem.head_size; i += 4) {
        expected[band] +=
            (load<1>(block.address(g.y, query) + i) * load<1>(block.address(g.dy, query) + i))[0];
      }
      expected[band] = sum_of_lanes<4>(expected[band]);
      if (real) log_sum_exp[band] = g.log_sum_exp[block.query_at(query)];
      if (real && lane_index() % 4 == 0) g.expected[block.query_at(query)] = expected[band];
    }

    Tile<kSize> dq;
    const auto hold = [&] {
      return HeldPair<typename Ops::Held>{Ops::hold(own_q), Ops::hold(own_dy)};
    };
    block.stream(g.in.k, g.in.v, hold, [&](int first, auto k, auto v, const auto& q_and_dy) {
      for (int at = 0; at < Sizes::kChunkRows && first + at < problem.keys; at += kTileRows) {
        Tile<16> p = Ops::dot_products(q_and_dy.first, k.from(at));
        Tile<16> ds = Ops::dot_products(q_and_dy.second, v.from(at));
        for_each_pair(p, ds, [&](float& score, float& d_weight, int band, int column) {
          const int key = first + at + column;
          g.differentiate(score, d_weight, log_sum_exp[band], expected[band],
                          block.kept(block.row(band), key), key < problem.keys);
        });
        Ops::add_weighted(dq, ds, k.from(at));
      }
    });
    block.write(g.out.q, dq);
  }
};

/// dV = Pᵀ · dy and dK = dSᵀ · Q. Its tiles are [keys, queries].
template <class T, int kSize>
struct AttentionKeyGradients {
  using Ops = TileOps<T, kSize>;
  using Sizes = AttentionShape<T, kSize>;
  static constexpr int kThreads = Sizes::kWarps * kWarp;
  static constexpr int kSharedBytes = Sizes::shared_bytes(2);

  AttentionGradients<T> g;

  VIT_DEVICE void operator()() const {
    const AttentionProblem& problem = g.problem;
    HeadBlock<T, kSize> block(problem, problem.keys);
    const auto own_k = block.fetch_own(g.in.k);
    const auto own_v = block.fetch_own(g.in.v);

    Tile<kSize> dk;
    Tile<kSize> dv;
    const auto hold = [&] {
      return HeldPair<typename Ops::Held>{Ops::hold(own_k), Ops::hold(own_v)};
    };
    block.stream(g.in.q, g.dy, hold, [&](int first, auto q, auto dy, const auto& k_and_v) {
      for (int at = 0; at < Sizes::kChunkRows && first + at < problem.queries; at += kTileRows) {
        Tile<16> p = Ops::dot_products(k_and_v.first, q.from(at));
        Tile<16> ds = Ops::dot_products(k_and_v.second, dy.from(at));
        for_each_pair(p, ds, [&](float& score, float& d_weight, int band, int column) {
          const int query = first + at + column;
          const bool real = query < problem.queries;
          const Index index = block.query_at(real ? query : 0);
          g.differentiate(score, d_weight, g.log_sum_exp[index], g.expected[index],
                          block.kept(query, block.row(band)), real);
        });
        Ops::add_weighted(dv, p, dy.from(at));
        Ops::add_weighted(dk, ds, q.from(at));
      }
    });
    block.write(g.out.k, dk);
    block.write(g.out.v, dv);
  }
};

}  // namespace vit::cuda
