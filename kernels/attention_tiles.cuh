/// The two products that attention is made of, for one warp and 16 rows: on the tensor cores in
/// bf16, and on the ordinary ones in fp32. Both hold their sums as `mma` does, so one algorithm
/// serves both.
#pragma once

#include <cstdint>

#include "kernels/vector.cuh"

namespace vit::cuda {

inline constexpr int kTileRows = 16;

/// A warp's [16, kColumns] floats. A lane holds two rows, and two neighbours in every eight
/// columns.
template <int kColumns>
struct Tile {
  float values[kColumns / 8][4] = {};

  /// The lane's row in the upper (0) or the lower (1) band of eight.
  static VIT_DEVICE int row(int band) { return lane_index() / 4 + 8 * band; }
  static VIT_DEVICE int column(int group, int neighbour) {
    return 8 * group + 2 * (lane_index() % 4) + neighbour;
  }

  /// Calls `visit(value, band, column)` for each of the lane's elements.
  template <class Visit>
  VIT_DEVICE void for_each(const Visit& visit) {
    VIT_DEVICE_UNROLL for (int group = 0; group < kColumns / 8; ++group) {
      VIT_DEVICE_UNROLL for (int i = 0; i < 4; ++i)
          visit(values[group][i], i / 2, column(group, i % 2));
    }
  }
};

/// Rows of kSize elements in shared memory. An odd number of 16-byte units from one to the next
/// puts any eight of them in different banks.
template <class T, int kSize>
struct SharedRows {
  static constexpr int kStride = kSize + 16 / sizeof(T);
  T* data;

  VIT_DEVICE T* row(int index) const { return data + index * kStride; }
  VIT_DEVICE SharedRows from(int first) const { return {row(first)}; }
};

template <class T, int kSize>
struct TileOps;

template <int kSize>
struct TileOps<Bf16, kSize> {
  using Rows = SharedRows<Bf16, kSize>;

  /// 16 rows, in registers.
  struct Held {
    std::uint32_t fragments[kSize / 16][4];
  };

  static VIT_DEVICE Held hold(Rows rows) {
    Held held;
    VIT_DEVICE_UNROLL for (int k = 0; k < kSize / 16; ++k) {
      load_matrices<false>(held.fragments[k],
                           rows.row(lane_index() % 16) + 16 * k + lane_index() / 16 * 8);
    }
    return held;
  }

  /// a · bᵀ, for 16 rows of each.
  static VIT_DEVICE Tile<16> dot_products(const Held& a, Rows b) {
    Tile<16> out;
    const Bf16* own = b.row(lane_index() / 16 * 8 + lane_index() % 8) + lane_index() / 8 % 2 * 8;
    VIT_DEVICE_UNROLL for (int k = 0; k < kSize / 16; ++k) {
      std::uint32_t fragments[4];
      load_matrices<false>(fragments, own + 16 * k);
      mma(out.values[0], a.fragments[k], fragments[0], fragments[1]);
      mma(out.values[1], a.fragments[k], fragments[2], fragments[3]);
    }
    return out;
  }

  /// sums += weights · b, for 16 rows of b.
  static VIT_DEVICE void add_weighted(Tile<kSize>& sums, const Tile<16>& weights, Rows b) {
    std::uint32_t a[4];
    VIT_DEVICE_UNROLL for (int r = 0; r < 4; ++r) {
      const float* pair = weights.values[r / 2] + r % 2 * 2;
      const __nv_bfloat162_raw rounded = __floats2bfloat162_rn(pair[0], pair[1]);
      a[r] = rounded.x | std::uint32_t{rounded.y} << 16;
    }
    const Bf16* own = b.row(lane_index() % 16) + lane_index() / 16 * 8;
    VIT_DEVICE_UNROLL for (int n = 0; n < kSize / 16; ++n) {
      std::uint32_t fragments[4];
      load_matrices<true>(fragments, own + 16 * n);
      mma(sums.values[2 * n], a, fragments[0], fragments[1]);
      mma(sums.values[2 * n + 1], a, fragments[2], fragments[3]);
    }
  }
};

template <int kSize>
struct TileOps<float, kSize> {
  using Rows = SharedRows<float, kSize>;
  using Held = Rows;  // too large for registers

  static VIT_DEVICE Held hold(Rows rows) { return rows; }

  static VIT_DEVICE Tile<16> dot_products(const Held& a, Rows b) {
    Tile<16> out;
    for (int k = 0; k < kSize; k += 4) {
      out.for_each([&](float& sum, int band, int column) {
        const Floats<4> products = load<4>(a.row(out.row(band)) + k) * load<4>(b.row(column) + k);
        VIT_DEVICE_UNROLL for (int i = 0; i < 4; ++i) sum += products[i];
      });
    }
    return out;
  }

  /// Each weight comes from the lane of the four in this row that holds it.
  static VIT_DEVICE void add_weighted(Tile<kSize>& sums, const Tile<16>& weights, Rows b) {
    VIT_DEVICE_UNROLL for (int k = 0; k < kTileRows; ++k) {
      const int holder = lane_index() / 4 * 4 + k % 8 / 2;
      const float upper = shuffle(weights.values[k / 8][k % 2], holder);
      const float lower = shuffle(weights.values[k / 8][2 + k % 2], holder);
      VIT_DEVICE_UNROLL for (int group = 0; group < kSize / 8; ++group) {
        const Floats<2> pair = load<2>(b.row(k) + sums.column(group, 0));
        VIT_DEVICE_UNROLL for (int i = 0; i < 4; ++i) sums.values[group][i] +=
            (i < 2 ? upper : lower) * pair[i % 2];
      }
    }
  }
};

}  // namespace vit::cuda
