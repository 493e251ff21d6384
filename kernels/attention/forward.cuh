/// Fused attention, with an online softmax and no Q×N matrix in memory. Streamed rows are padded to
/// 16, so 197 cost as much as 208.
#pragma once

#include "kernels/attention/head.cuh"

namespace vit::cuda {

template <class T>
struct Qkv {
  HeadRows<T> q;
  HeadRows<T> k;
  HeadRows<T> v;
};

/// Scores of keys past the end get no weight.
template <int kKeys>
VIT_DEVICE void mask_past(int keys, Tile<kKeys>& scores) {
  if constexpr (kKeys == kTileRows)
    scores.for_each([&](float& score, int, int key) { score = key < keys ? score : -kInfinity; });
}

/// A key bias takes up to 30 registers, so it has kernels of its own, which the causal mask shares.
template <class Cores, int kSize, bool kBiased, BlockSizes kSizes>
struct AttentionForward {
  using Block = HeadBlock<Cores, kSize, 1, kSizes>;
  using T = typename Cores::Element;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kSharedBytes = Block::kSharedBytes;
  static constexpr int kBlocksAnSm = kSizes.blocks_an_sm;

  AttentionProblem problem;
  Qkv<T> in;
  HeadRows<T> y;
  float* log_sum_exp;
  Divisor blocks_a_head;

  VIT_DEVICE void operator()() const {
    const auto [item, in_head] = blocks_a_head.divide(block_index());
    const Block block(problem, problem.queries, item, in_head);

    block.fetch_own(0, in.q);
    block.start(in.k, in.v);
    const float to_base_2 = problem.scale * kLog2E;
    Tile<kSize> sums{};
    float largest[2] = {-kInfinity, -kInfinity};  // score so far, in base 2
    float total[2] = {0, 0};                      // this lane's share of the denominator

    const auto hold = [&] { return Cores::hold(block.own(0)); };
    block.stream(in.k, in.v, hold, [&]<int kKeys>(const Step<T, kSize, kKeys>& k_v, const auto& q) {
      Tile<kKeys> scores;
      Cores::dot_products(scores, q, k_v.a);
      Cores::finish(scores);

      if constexpr (kBiased) {
        if (problem.key_bias != nullptr) block.add_key_bias(scores, k_v.first);
        if (problem.causal) block.mask_later_keys(scores, k_v.first);
      }
      mask_past(problem.keys - k_v.first, scores);
      float raised[2] = {-kInfinity, -kInfinity};
      scores.for_each(
          [&](float score, int band, int) { raised[band] = fmaxf(raised[band], score); });
      float shrink[2];
      VIT_DEVICE_UNROLL for (int band = 0; band < 2; ++band) {
        raised[band] = fmaxf(largest[band], max_of_lanes<4>(raised[band]) * to_base_2);
        shrink[band] = fast_exp2(largest[band] - raised[band]);
        largest[band] = raised[band];
        total[band] *= shrink[band];
      }
      sums.for_each([&](float& sum, int band, int) { sum *= shrink[band]; });
      scores.for_each([&](float& score, int band, int) {
        score = fast_exp2(fmaf(score, to_base_2, -largest[band]));
        total[band] += score;
      });
      block.template drop<false>(scores, k_v.first);
      Cores::add_weighted(sums, scores, k_v.b);
      Cores::finish(sums);
    });

    VIT_DEVICE_UNROLL for (int band = 0; band < 2; ++band) {
      total[band] = sum_of_lanes<4>(total[band]);
      if (lane_index() % 4 == 0 && block.row(band) < problem.queries) {
        log_sum_exp[block.item() * problem.queries + block.row(band)] =
            largest[band] + fast_log2(total[band]);
      }
      total[band] = fast_reciprocal(total[band]);
    }
    sums.for_each([&](float& sum, int band, int) { sum *= total[band]; });
    block.write_own(0, y, sums);
  }
};

}  // namespace vit::cuda
