/// The GEMM's innermost loop: a tile of the result that stays in registers.
#pragma once

#include <array>
#include <utility>

#include "vit/cpu/gemm/dot.hpp"
#include "vit/cpu/gemm/lookahead.hpp"

namespace vit::cpu {

inline constexpr Index kLookaheadK = 32;

/// c [rows, columns] = start + a [rows, K] · b [K, columns]. In bf16 and int8, K counts words.
struct Gemm {
  Index rows = 0;
  Index columns = 0;
  Index k_size = 0;
  Matrix a{};
  Matrix b{};
  Matrix c{};
  Matrix start{};  ///< null for zero, a repeated row for a bias, or `c` to accumulate

  Lookahead* ahead = nullptr;  ///< takes a step for each `kLookaheadK` of each tile

  Gemm block(Range of_rows, Range of_columns) const {
    return {of_rows.size(),
            of_columns.size(),
            k_size,
            a.from(of_rows.begin, 0),
            b.from(0, of_columns.begin),
            c.from(of_rows.begin, of_columns.begin),
            start.from(of_rows.begin, of_columns.begin),
            ahead};
  }
};

/// A panel is as many columns as one tile covers.
inline constexpr int kPanelVecs = kRegisters == 32 ? 4 : 2;
inline constexpr Index kPanelWidth = kPanelVecs * kLanes;

namespace detail {

/// Rows are limited, as each address takes a register.
inline constexpr int kMostTileRows = 9;
template <class Dot>
constexpr int tile_rows(int vecs) {
  return std::min(Dot::kSumRegisters / vecs, kMostTileRows);
}

/// Computes the tile of Rows × Vecs registers whose corner is (`first_row`, `column`).
/// `last` is the number of lanes in the last register.
template <int Rows, int Vecs, class Dot, class Lanes>
VIT_ALWAYS_INLINE void multiply_tile(const Gemm& p, const Dot& dot, Index first_row, Index column,
                                     Lanes last) {
  // A low-precision tile is short, so it cannot wait for `start` to come from memory.
  constexpr bool kAddsStartLast = Dot::kPerWord > 1;
  const auto start = [&](int r, int v) VIT_INLINE_LAMBDA {
    const float* at = p.start.row(first_row + r) + column + v * kLanes;
    return v + 1 < Vecs ? load(at) : load(at, last);
  };
  Vec sums[Rows][Vecs];
  if (kAddsStartLast || p.start.data == nullptr) {
    VIT_UNROLL for (int r = 0; r < Rows; ++r) {
      VIT_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] =
          dot.zero(first_row + r, column + v * kLanes);
    }
  } else {
    VIT_UNROLL for (int r = 0; r < Rows; ++r) {
      VIT_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = start(r, v);
    }
  }

  const float* a = p.a.row(first_row);
  const float* b = p.b.data + column;
  const Index run = p.ahead != nullptr ? kLookaheadK : p.k_size;
  for (Index left = p.k_size; left > 0; left -= run) {
    if (p.ahead != nullptr) p.ahead->step();
    for (Index k = std::min(run, left); k > 0; --k, a += p.a.column_stride, b += p.b.row_stride) {
      decltype(Dot::load_b(b)) b_row[Vecs];
      VIT_UNROLL for (int v = 0; v < Vecs; ++v) b_row[v] = Dot::load_b(b + v * kLanes);
      VIT_UNROLL for (int r = 0; r < Rows; ++r) {
        const auto word = Dot::load_a(a + r * p.a.row_stride);
        VIT_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] =
            Dot::step(word, b_row[v], sums[r][v]);
      }
    }
  }

  VIT_UNROLL for (int r = 0; r < Rows; ++r) {
    VIT_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] =
        dot.finish(sums[r][v], first_row + r, column + v * kLanes);
  }
  if (kAddsStartLast && p.start.data != nullptr) {
    VIT_UNROLL for (int r = 0; r < Rows; ++r) {
      VIT_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] += start(r, v);
    }
  }
  float* c = p.c.row(first_row) + column;
  const Index c_stride = p.c.row_stride;
  VIT_UNROLL for (int r = 0; r < Rows; ++r, c += c_stride) {
    VIT_UNROLL for (int v = 0; v + 1 < Vecs; ++v) store(c + v * kLanes, sums[r][v]);
    store(c + (Vecs - 1) * kLanes, sums[r][Vecs - 1], last);
  }
}

template <int Rows, int Vecs, class Dot>
void multiply_tiles(const Gemm& p, const Dot& dot, Range rows, Index column) {
  // Where masks cost nothing, a second tile for whole registers would only double the code.
  constexpr bool kAlwaysMasked = kLanes == 16;
  const Index last = std::min(p.columns - column - (Vecs - 1) * kLanes, kLanes);
  for (Index row = rows.begin; row < rows.end; row += Rows) {
    if (!kAlwaysMasked && last == kLanes) {
      multiply_tile<Rows, Vecs>(p, dot, row, column, AllLanes{});
    } else {
      multiply_tile<Rows, Vecs>(p, dot, row, column, last);
    }
  }
}

template <int Vecs, class Dot>
void multiply_panel(const Gemm& p, const Dot& dot, Index column) {
  static constexpr auto kByRows = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{&multiply_tiles<I + 1, Vecs, Dot>...};
  }
  (std::make_integer_sequence<int, tile_rows<Dot>(Vecs)>{});

  // Tiles of near-equal height (17 rows are 6 + 6 + 5): a low one would wait on its own sums.
  const Index tiles = ceil_div(p.rows, tile_rows<Dot>(Vecs));
  const Index low = p.rows / tiles;
  const Index rows_in_high_tiles = p.rows % tiles * (low + 1);
  if (rows_in_high_tiles > 0) kByRows[low](p, dot, {0, rows_in_high_tiles}, column);
  kByRows[low - 1](p, dot, {rows_in_high_tiles, p.rows}, column);
}

}  // namespace detail

/// The GEMM, for operands that are already in cache. The rows of `b` and `c` must be contiguous,
/// and those of `b` readable up to a whole register.
template <class Dot = Fp32Dot>
void multiply_in_cache(const Gemm& p, const Dot& dot = {}) {
  static constexpr auto kByVecs = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{&detail::multiply_panel<I + 1, Dot>...};
  }
  (std::make_integer_sequence<int, kPanelVecs>{});

  for (Index column = 0; column < p.columns; column += kPanelWidth) {
    kByVecs[ceil_div(std::min(p.columns - column, kPanelWidth), kLanes) - 1](p, dot, column);
  }
}

}  // namespace vit::cpu
