/// GEMM in bf16 or int8, with fp32 or int32 sums. Each thread converts a block of `a` into its
/// cache, and takes it through `b` a panel at a time. No blocking changes the result.
#pragma once

#include "vit/cpu/gemm/gemm.hpp"
#include "vit/cpu/gemm/prepared.hpp"
#include "vit/cpu/gemm/winograd.hpp"

namespace vit::cpu {

/// c [rows, columns] = start + a [rows, K] · b [K, columns], where each of the three may be fp32 or
/// bf16. An epilogue writes `c` itself, unless that is fp32.
struct MixedGemm {
  Index rows = 0;
  Index columns = 0;
  Index k_size = 0;
  AnyMatrix a{};
  AnyMatrix b{};
  AnyMatrix c{};
  Matrix start{};
  /// Stands for `b` if it is not null, from the output `first_output` on. int8 needs it.
  const Tensor* prepared = nullptr;
  Index first_output = 0;
};

namespace detail {

/// One thread's part of a GEMM.
template <class Dot>
class LowPrecisionPart {
 public:
  LowPrecisionPart(const MixedGemm& p, TileEpilogue epilogue) : p_(p), epilogue_(epilogue) {}

  void run(Range rows, Range columns) {
    // A `b` that is not prepared is packed again for each block of rows, so those blocks are tall.
    const Index row_blocks =
        ceil_div(rows.size(), p_.prepared != nullptr ? kBlockRows : 2 * kBlockRows);
    for (Index row_block = 0; row_block < row_blocks; ++row_block) {
      rows_ = rows.piece(row_block, row_blocks);
      convert_a();
      for (Range panel = panel_at(columns.begin, columns.end); panel.size() > 0;) {
        const Range next = panel_at(panel.end, columns.end);
        for (Index block = 0; block < k_blocks_; ++block) {
          const bool last = block + 1 == k_blocks_;
          Lookahead ahead =
              last ? look_ahead(next, k_block(0)) : look_ahead(panel, k_block(block + 1));
          multiply_block(panel, k_block(block), ahead);
        }
        panel = next;
      }
    }
  }

 private:
  static constexpr bool kInt8 = std::is_base_of_v<Int8Dot, Dot>;
  static constexpr bool kWidens = kInt8 && !std::is_same_v<Dot, Int8Dot>;  // to int16
  static constexpr Index kTileRows = tile_rows<Dot>(kPanelVecs);

  Range panel_at(Index column, Index end) const {
    return {column,
            std::min(round_up(p_.first_output + column + 1, kPanelWidth) - p_.first_output, end)};
  }

  /// In words.
  Range k_block(Index index) const { return Range{0, words_}.piece(index, k_blocks_); }

  void convert_a() {
    const Index count = rows_.size();
    if constexpr (!kInt8) {
      if (p_.a.dtype == DType::bf16 && p_.a.column_stride == 1 && p_.k_size % 2 == 0 &&
          p_.a.row_stride % 2 == 0) {
        a_ = as_words(p_.a.as<Bf16>().from(rows_.begin, 0));
        return;
      }
    }
    // An odd number of cache lines spreads the rows over the cache's sets.
    const Index lines = ceil_div(kWidens ? 2 * words_ : words_, kFloatsALine) | 1;
    a_memory_ = Tensor::empty({count, lines * kFloatsALine});
    a_ = as_matrix(a_memory_);
    with_type(p_.a.dtype, [&]<class T>() {
      const MatrixOf<T> from = p_.a.as<T>().from(rows_.begin, 0);
      if constexpr (kInt8) {
        const MatrixOf<std::uint8_t> bytes{reinterpret_cast<std::uint8_t*>(a_.data),
                                           4 * a_.row_stride};
        quantize_rows(bytes, row_scales_, from, count, p_.k_size, kInt8Offset);
      } else {
        pack_a_words(a_, from, count, p_.k_size);
      }
    });
    if constexpr (kWidens) a_ = Dot::widen_a(a_, row_offsets_, count, words_);
  }

  /// The elements of K in these words.
  Index k_in(Range words) const { return std::min(2 * words.end, p_.k_size) - 2 * words.begin; }

  Lookahead look_ahead(Range panel, Range words) const {
    if (panel.size() == 0) return {};
    const Index steps = ceil_div(rows_.size(), kTileRows) * ceil_div(words.size(), kLookaheadK);
    if (p_.prepared != nullptr)
      return {prepared_b(panel, words), 1, words.size() * kPanelWidth, steps};
    Lookahead ahead;
    with_type(p_.b.dtype, [&]<class T>() {
      ahead = {p_.b.as<T>().from(2 * words.begin, panel.begin), k_in(words), panel.size(), steps};
    });
    return ahead;
  }

  Matrix prepared_b(Range panel, Range words) const {
    return PreparedWeight(*p_.prepared).from(p_.first_output + panel.begin).from(words.begin, 0);
  }

  Matrix b_words(Range panel, Range words) {
    if constexpr (kWidens)
      return Dot::widen_b(wide_b_.data(), column_offsets_, prepared_b(panel, words), words_);
    if (p_.prepared != nullptr) return prepared_b(panel, words);
    const Matrix packed{scratch_.b, round_up(panel.size(), kLanes)};
    with_type(p_.b.dtype, [&]<class T>() {
      pack_b_words(packed, p_.b.as<T>().from(2 * words.begin, panel.begin), k_in(words),
                   panel.size());
    });
    return packed;
  }

  Dot dot_for(Index first_row, Range panel) const {
    if constexpr (kInt8) {
      const PreparedWeight b(*p_.prepared);
      const Index output = p_.first_output + panel.begin;
      if constexpr (kWidens) {
        return {{{}, row_scales_ + first_row, b.scales(output), column_offsets_},
                row_offsets_ + first_row};
      } else {
        return {{}, row_scales_ + first_row, b.scales(output), b.offsets(output)};
      }
    } else {
      return {};
    }
  }

  void multiply_block(Range panel, Range words, Lookahead& ahead) {
    const Matrix b = b_words(panel, words);
    const Index tiles = ceil_div(rows_.size(), kTileRows);
    constexpr Index kTilesAtOnce = kEpilogueRows / kTileRows;
    for (Index tile = 0; tile < tiles; tile += kTilesAtOnce) {
      const Range own{rows_.size() * tile / tiles,
                      rows_.size() * std::min(tile + kTilesAtOnce, tiles) / tiles};
      const Range rows{rows_.begin + own.begin, rows_.begin + own.end};
      const bool in_place = p_.c.dtype == DType::f32;
      const Matrix sums =
          in_place ? p_.c.as<float>().from(rows.begin, panel.begin)
                   : Matrix{scratch_.a, kPanelWidth}.from(k_blocks_ > 1 ? own.begin : 0, 0);
      const Matrix start = words.begin == 0 ? p_.start.from(rows.begin, panel.begin) : sums;
      with_type(p_.c.dtype, [&]<class T>() {
        prefetch_to_write(p_.c.as<T>().from(rows.begin, panel.begin), rows.size(), panel.size());
      });
      multiply_in_cache({own.size(), panel.size(), words.size(), a_.from(own.begin, words.begin), b,
                         sums, start, &ahead},
                        dot_for(own.begin, panel));
      if (words.end < words_) continue;
      if (epilogue_) {
        epilogue_(sums, rows, panel);
      } else if (!in_place) {
        copy_rows(p_.c.as<Bf16>().from(rows.begin, panel.begin), sums, rows.size(), panel.size());
      }
    }
  }

  const MixedGemm& p_;
  TileEpilogue epilogue_;
  Index words_ = kInt8 ? QuantizedWeight::padded_k(p_.k_size) / 4 : ceil_div(p_.k_size, 2);
  Index k_blocks_ = kInt8 ? 1 : ceil_div(words_, kBlockK);  // int32 sums stay in the registers
  PackedOperands& scratch_ = per_thread<PackedOperands>();
  Range rows_;  // the present block of `a`
  Matrix a_;
  Tensor a_memory_;
  float row_scales_[kBlockRows];
  // Only for operands that are widened.
  Tensor wide_b_ = kWidens ? Tensor::empty({words_, 2, kPanelWidth}) : Tensor{};
  std::int32_t row_offsets_[kBlockRows];
  std::int32_t column_offsets_[kPanelWidth];
};

template <class Dot>
void multiply_with(const MixedGemm& p, TileEpilogue epilogue) {
  const GemmCosts costs{.packing_rows = p.prepared != nullptr ? 8 : 16,
                        .packing_columns = std::is_base_of_v<Int8Dot, Dot> ? 256 : 128};
  share_gemm(
      {p.rows, p.columns, ceil_div(p.k_size, Dot::kPerWord)}, costs,
      [&](Range rows, Range columns) { LowPrecisionPart<Dot>(p, epilogue).run(rows, columns); });
}

}  // namespace detail

/// Why this build has no GEMM in a precision. Empty if it has one.
inline std::string unsupported_gemm_reason(DType precision) {
  if (precision == DType::bf16 && !kHasBf16)
    return "this CPU, or this build, has no bf16 instructions (AVX-512 BF16, or Arm's BF16)";
  if (precision == DType::i8 && !kHasInt8)
    return "this CPU, or this build, has no int8 instructions (AVX2, or Arm's dot product)";
  return precision == DType::f16 || precision == DType::i32
             ? "the precisions are fp32, bf16 and int8"
             : "";
}

/// `p` in any precision. In fp32 all its matrices are fp32.
inline void multiply(DType precision, const MixedGemm& p, TileEpilogue epilogue = {}) {
  if (precision == DType::f32) {
    return multiply(
        {p.rows, p.columns, p.k_size, p.a.as<float>(), p.b.as<float>(), p.c.as<float>(), p.start},
        epilogue);
  }
  if constexpr (kHasBf16) {
    if (precision == DType::bf16) return detail::multiply_with<Bf16Dot>(p, epilogue);
  }
  if constexpr (kHasInt8) {
    require(p.prepared != nullptr, "cpu: int8 is for inference; train in fp32 or bf16");
    if (precision == DType::i8) return detail::multiply_with<BestInt8Dot>(p, epilogue);
  }
  fail("cpu: ", unsupported_gemm_reason(precision));
}

}  // namespace vit::cpu
