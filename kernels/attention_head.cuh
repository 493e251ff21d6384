/// How attention's kernels find a head's rows and move them. A block owns some rows of one head,
/// 16 for each warp, and streams the rows of the other side past them through shared memory.
#pragma once

#include "kernels/attention_tiles.cuh"

namespace vit::cuda {

/// One of Q, K, V, the output, or their gradients: [B, rows, stride], from its first column on.
template <class T>
struct HeadRows {
  T* data;
  int rows;  ///< of one sample
  int stride;
};

struct AttentionProblem {
  int heads;
  int head_size;
  int queries;
  int keys;
  float scale;   ///< of the scores
  bool aligned;  ///< every head's rows are whole 16-byte units
  DropoutMask mask;
};

/// Shared memory holds two buffers, each with a chunk of two streamed matrices, and the own rows.
/// It does not depend on the number of tokens. In fp32 it is within the 64 KB that sm_75 has, and
/// in bf16 small enough that a card with 99 KB runs several blocks on each SM.
template <class T, int kSize>
struct AttentionShape {
  static constexpr bool kBf16 = sizeof(T) == 2;
  static constexpr int kWarps = kBf16 || kSize <= 64 ? 4 : kSize <= 80 ? 2 : 1;
  static constexpr int kOwnRows = kWarps * kTileRows;
  static constexpr int kChunkRows = kBf16 ? 32 : 16;

  /// In bf16 the own rows move on to registers, so they may lie where the second buffer will.
  static constexpr int kOwnRowsAt = (kBf16 ? 2 : 4) * kChunkRows;

  static constexpr int shared_bytes(int own_matrices) {
    return std::max(kOwnRowsAt + own_matrices * kOwnRows, 4 * kChunkRows) *
           SharedRows<T, kSize>::kStride * sizeof(T);
  }
};

/// This block's head and rows. kSize is the head size, padded with zeros.
template <class T, int kSize>
class HeadBlock {
 public:
  using Sizes = AttentionShape<T, kSize>;
  using Rows = SharedRows<T, kSize>;

  VIT_DEVICE HeadBlock(const AttentionProblem& problem, int own_side_rows)
      : problem_(problem), own_side_rows_(own_side_rows) {
    const int blocks_a_head = (own_side_rows + Sizes::kOwnRows - 1) / Sizes::kOwnRows;
    item_ = block_index() / blocks_a_head;
    first_row_ = block_index() % blocks_a_head * Sizes::kOwnRows;
    if (problem.mask.active()) mask_ = mask_of_sample(problem.mask, item_ / problem.heads);
  }

  /// The row in the head of this lane, in the upper or the lower band.
  VIT_DEVICE int row(int band) const { return warp_row() + Tile<8>::row(band); }

  /// Where a query's number is in [B, heads, Q].
  VIT_DEVICE Index query_at(int query) const { return Index{item_} * problem_.queries + query; }

  VIT_DEVICE float kept(int query, int key) const {
    if (!problem_.mask.active()) return 1;
    const auto keys = static_cast<std::uint32_t>(problem_.keys);
    return mask_.factor((item_ % problem_.heads * keys + key) * keys + query);
  }

  VIT_DEVICE T* address(HeadRows<T> matrix, int index) const {
    const Index sample = item_ / problem_.heads;
    return matrix.data + (sample * matrix.rows + index) * matrix.stride +
           item_ % problem_.heads * problem_.head_size;
  }

  /// Starts to fetch the block's own rows, and returns this warp's. They are there after `arrive`.
  VIT_DEVICE Rows fetch_own(HeadRows<T> matrix) {
    const Rows rows = shared().from(Sizes::kOwnRowsAt + own_matrices_++ * Sizes::kOwnRows);
    fetch<Sizes::kOwnRows>(rows, matrix, first_row_);
    return rows.from(warp_index() * kTileRows);
  }

  /// Waits until all that was fetched is there, and every warp has finished with what it had.
  static VIT_DEVICE void arrive() {
    wait_for_copies();
    sync_block();
  }

  /// Calls `prepare()` once the own rows are there. Then it calls `visit(first, a, b, its result)`
  /// for each chunk of two matrices' rows, in the warps that own any row, while it fetches the
  /// next.
  template <class Prepare, class Visit>
  VIT_DEVICE void stream(HeadRows<T> a, HeadRows<T> b, const Prepare& prepare, const Visit& visit) {
    constexpr int kChunk = Sizes::kChunkRows;

    const auto buffer = [&](int first) { return shared().from(first / kChunk % 2 * 2 * kChunk); };
    const auto fetch_chunk = [&](int first) {
      fetch<kChunk>(buffer(first), a, first);
      fetch<kChunk>(buffer(first).from(kChunk), b, first);
    };
    fetch_chunk(0);
    arrive();
    const auto prepared = prepare();
    if (Sizes::kBf16 && a.rows > kChunk) sync_block();  // the second buffer is now free
    for (int first = 0; first < a.rows; first += kChunk) {
      const bool more = first + kChunk < a.rows;
      if (more) fetch_chunk(first + kChunk);
      if (warp_row() < own_side_rows_)
        visit(first, buffer(first), buffer(first).from(kChunk), prepared);
      if (more) arrive();
    }
  }

  /// Writes the warp's rows.
  VIT_DEVICE void write(HeadRows<T> matrix, const Tile<kSize>& tile) const {
    VIT_DEVICE_UNROLL for (int band = 0; band < 2; ++band) {
      if (row(band) >= own_side_rows_) continue;
      T* out = address(matrix, row(band));
      VIT_DEVICE_UNROLL for (int group = 0; group < kSize / 8; ++group) {
        const int column = tile.column(group, 0);
        const Floats<2> pair{{tile.values[group][2 * band], tile.values[group][2 * band + 1]}};
        if (column >= problem_.head_size) continue;
        if (problem_.aligned) {
          store(out + column, pair);
          continue;
        }
        out[column] = static_cast<T>(pair[0]);
        if (column + 1 < problem_.head_size) out[column + 1] = static_cast<T>(pair[1]);
      }
    }
  }

 private:
  VIT_DEVICE int warp_row() const { return first_row_ + warp_index() * kTileRows; }

  static VIT_DEVICE Rows shared() { return {reinterpret_cast<T*>(shared_memory())}; }

  /// Rows and columns past the matrix's end become zeros.
  template <int kRows>
  VIT_DEVICE void fetch(Rows to, HeadRows<T> from, int first) const {
    constexpr int kUnit = 16 / sizeof(T);
    constexpr int kUnitsARow = kSize / kUnit;
    const T* start = address(from, first);
    for (int i = thread_index(); i < kRows * kUnitsARow; i += Sizes::kWarps * kWarp) {
      // Eight lanes write at once: to one row if it has room for them, else to eight rows.
      const int index = kUnitsARow % 8 == 0 ? i / kUnitsARow : i / (8 * kUnitsARow) * 8 + i % 8;
      const int column = (kUnitsARow % 8 == 0 ? i : i / 8) % kUnitsARow * kUnit;
      const int real = first + index < from.rows ? problem_.head_size - column : 0;
      const T* source = real > 0 ? start + Index{index} * from.stride + column : start;
      if (problem_.aligned) {
        copy_async(to.row(index) + column, source, real > 0);
      } else {
        for (int j = 0; j < kUnit; ++j)
          to.row(index)[column + j] = j < real ? source[j] : static_cast<T>(0.0F);
      }
    }
  }

  const AttentionProblem& problem_;
  int own_side_rows_;
  int own_matrices_ = 0;
  int item_;  // sample · heads + head
  int first_row_;
  SampleMask mask_{};
};

}  // namespace vit::cuda
