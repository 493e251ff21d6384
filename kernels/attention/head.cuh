/// How attention's kernels find a head's rows and move them. A block owns some rows of one head,
/// 16 for each warp, and streams the rows of the other side past them through shared memory.
#pragma once

#include "kernels/divisor.cuh"
#include "kernels/dropout.cuh"
#include "kernels/gemm/cores.cuh"
#include "kernels/warp.cuh"

namespace vit::cuda {

/// One of Q, K, V, the output, or their gradients: [B, rows, stride], from its first column on.
template <class T>
struct HeadRows {
  T* data;
  int rows;  ///< of one sample
  int stride;
};

struct AttentionProblem {
  Divisor heads;
  int head_size;
  int queries;
  int keys;
  float scale;   ///< of the scores
  bool aligned;  ///< every head's rows are whole 16-byte units
  bool causal;
  DropoutMask mask;
  const float* key_bias;  ///< [B, keys], or null

  /// A causal mask is a bias of -∞ on later keys.
  bool is_biased() const { return causal || key_bias != nullptr; }
};

/// A kernel's sizes, none of which depends on the number of tokens.
struct BlockSizes {
  int warps;
  int chunk;             ///< streamed rows that are fetched at once
  int step;              ///< and that are multiplied at once
  int stages;            ///< chunks in shared memory
  int blocks_an_sm = 0;  ///< that the registers must leave room for
};

/// kRows streamed rows of two matrices. Only a step of 16 can reach past the end.
template <class T, int kSize, int kRows>
struct Step {
  int first;
  int stage;
  SharedRows<T, kSize> a;
  SharedRows<T, kSize> b;
};

struct NothingMore {
  VIT_DEVICE void operator()(int /*first*/, int /*stage*/) const {}
};

/// This block's head and rows. kSize is the head size, padded with zeros. Shared memory holds the
/// rows of kOwn matrices, then in each stage a chunk of two others.
template <class Cores, int kSize, int kOwn, BlockSizes kSizes>
class HeadBlock {
 public:
  using T = typename Cores::Element;
  using Rows = SharedRows<T, kSize>;
  static constexpr int kThreads = kSizes.warps * kWarp;
  static constexpr int kOwnRows = kSizes.warps * kTileRows;
  static constexpr int kChunk = kSizes.chunk;
  static constexpr int kStages = kSizes.stages;
  static constexpr int kStep = kSizes.step;
  static constexpr int kSharedBytes =
      (kOwn * kOwnRows + kStages * 2 * kChunk) * Rows::kStride * sizeof(T);

  static constexpr int blocks_for(int rows) { return (rows + kOwnRows - 1) / kOwnRows; }

  /// `block` counts within the head.
  VIT_DEVICE HeadBlock(const AttentionProblem& problem, int own_side_rows, int item, int block)
      : problem_(problem),
        own_side_rows_(own_side_rows),
        item_(item),
        sample_and_head_(problem.heads.divide(item)),
        first_row_(block * kOwnRows) {}

  /// A warp with no rows must still take part in its group's `wgmma`, but in nothing else.
  VIT_DEVICE bool warp_has_rows() const {
    return !kExact || first_row_ + uniform_warp_index() * kTileRows < own_side_rows_;
  }

  /// Hopper's kernels are given only heads of exactly their size, with no dropout or bias.
  static constexpr bool kExact = Cores::kWarpsTogether > 1;
  VIT_DEVICE int head_size() const { return kExact ? kSize : problem_.head_size; }
  VIT_DEVICE bool aligned() const { return kExact || problem_.aligned; }

  /// sample · heads + head
  VIT_DEVICE Index item() const { return item_; }

  /// The row in the head of this lane, in the upper or the lower band.
  VIT_DEVICE int row(int band) const { return warp_row() + Tile<8>::row(band); }

  VIT_DEVICE GlobalRows<T> head_of(HeadRows<T> matrix) const {
    const auto [sample, head] = sample_and_head_;
    const int sample_size = matrix.rows * matrix.stride;
    return {opaque(matrix.data + Index{sample} * sample_size + head * head_size()), matrix.rows,
            head_size(), matrix.stride, aligned()};
  }

  /// Adds the key bias to scores that are still to be scaled. Their keys start at `first`.
  template <int kKeys>
  VIT_DEVICE void add_key_bias(Tile<kKeys>& scores, int first) const {
    const float* bias = problem_.key_bias + Index{sample_and_head_.quotient} * problem_.keys;
    const float unscale = fast_reciprocal(problem_.scale);
    scores.for_each([&](float& score, int, int key) {
      score = fmaf(bias[min(first + key, problem_.keys - 1)], unscale, score);
    });
  }

  /// Under a causal mask, keys after a query's own get no weight.
  template <int kKeys>
  VIT_DEVICE void mask_later_keys(Tile<kKeys>& scores, int first) const {
    scores.for_each([&](float& score, int band, int key) {
      score = key <= row(band) - first ? score : -kInfinity;
    });
  }

  /// Multiplies the weights in a tile by their dropout factors. Its columns start at `first`, and
  /// are queries if the block owns keys.
  template <bool kOwnsKeys, int kColumns>
  VIT_DEVICE void drop(Tile<kColumns>& tile, int first) const {
    if (kExact || !problem_.mask.active()) return;
    const SampleMask mask = mask_of_sample(problem_.mask, sample_and_head_.quotient);
    const auto keys = static_cast<std::uint32_t>(problem_.keys);
    tile.for_each([&](float& value, int band, int column) {
      const int key = kOwnsKeys ? row(band) : first + column;
      const int query = kOwnsKeys ? first + column : row(band);
      value *= mask.factor((sample_and_head_.remainder * keys + key) * keys + query);
    });
  }

  static VIT_DEVICE Rows own(int matrix) { return shared().from(matrix * kOwnRows); }

  /// Starts to fetch the block's own rows, which are there when `stream` calls `prepare`.
  VIT_DEVICE void fetch_own(int matrix, HeadRows<T> from) const {
    fetch<kOwnRows, kThreads>(own(matrix), head_of(from).from(first_row_));
  }

  /// Writes the warp's rows, through the place where it had those of an own matrix.
  VIT_DEVICE void write_own(int matrix, HeadRows<T> to, const Tile<kSize>& tile) const {
    write(head_of(to).from(warp_row()), own(matrix).from(warp_index() * kTileRows), tile);
  }

  /// Starts to fetch the first chunks of `a` and `b`. `more(first row, stage)` may add to a chunk.
  template <class More = NothingMore>
  VIT_DEVICE void start(HeadRows<T> a, HeadRows<T> b, const More& more = {}) const {
    VIT_DEVICE_LOOP for (int stage = 0; stage < kStages - 1; ++stage)
        fetch_chunk(head_of(a), head_of(b), stage * kChunk, more);
  }

  /// After `start`: calls `prepare()` once the own rows are there, then `visit(step, its result)`
  /// for all rows of `a` and `b`, in the warps that own any row.
  template <class Prepare, class Visit, class More = NothingMore>
  VIT_DEVICE void stream(HeadRows<T> a, HeadRows<T> b, const Prepare& prepare, const Visit& visit,
                         const More& more = {}) const {
    const GlobalRows<T> a_rows = head_of(a);
    const GlobalRows<T> b_rows = head_of(b);
    arrive();
    const auto prepared = prepare();
    const int together = uniform_warp_index() / Cores::kWarpsTogether * Cores::kWarpsTogether;
    const bool works = first_row_ + together * kTileRows < own_side_rows_;
    for (int first = 0; first < a.rows; first += kChunk) {
      if (first > 0) arrive();
      fetch_chunk(a_rows, b_rows, first + (kStages - 1) * kChunk, more);
      if (!works) continue;
      const int count = a.rows - first < kChunk ? a.rows - first : kChunk;
      int at = 0;
      if constexpr (kStep > kTileRows) {
        VIT_DEVICE_LOOP for (; at + kStep <= count; at += kStep)
            visit(step_at<kStep>(first, at), prepared);
      }
      VIT_DEVICE_LOOP for (; at < count; at += kTileRows)
          visit(step_at<kTileRows>(first, at), prepared);
    }
  }

 private:
  VIT_DEVICE int warp_row() const { return first_row_ + warp_index() * kTileRows; }

  static VIT_DEVICE Rows shared() { return {reinterpret_cast<T*>(shared_memory())}; }

  template <int kRows>
  static VIT_DEVICE Step<T, kSize, kRows> step_at(int chunk_first, int at) {
    const int stage = static_cast<unsigned>(chunk_first) / kChunk % kStages;
    const Rows a = own(kOwn).from(stage * 2 * kChunk + at);
    return {chunk_first + at, stage, a, a.from(kChunk)};
  }

  template <class More>
  static VIT_DEVICE void fetch_chunk(const GlobalRows<T>& a, const GlobalRows<T>& b, int first,
                                     const More& more) {
    if (first < a.rows) {
      const auto to = step_at<kChunk>(first, 0);
      fetch<kChunk, kThreads>(to.a, a.from(first));
      fetch<kChunk, kThreads>(to.b, b.from(first));
      more(first, to.stage);
    }
    commit_copies();
  }

  /// Waits until the next chunk is there, and every warp has finished with the one before.
  static VIT_DEVICE void arrive() {
    wait_for_copies<kStages - 2>();
    Cores::publish();
    sync_block();
  }

  const AttentionProblem& problem_;
  int own_side_rows_;
  int item_;
  Divisor::Result sample_and_head_;
  int first_row_;
};

}  // namespace vit::cuda
