// The emulator's fragment layouts against CuTe's, so that the kernels and the emulator cannot share
// one misreading of the manual. It runs on the host alone.

#include <cstdio>

#include <cute/tensor.hpp>

#include "fragments.hpp"

namespace {

using emulator::Position;

/// CuTe maps (lane, element) to a column-major index in a tile of `rows` rows.
template <class Layout, class Ours>
int mismatches(int elements, int rows, const Ours& ours) {
  int found = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < elements; ++i) {
      const int index = Layout{}(lane, i);
      const Position at = ours(lane, i);
      found += at.row == index % rows && at.column == index / rows ? 0 : 1;
    }
  }
  return found;
}

/// CuTe maps (lane, bit) to a bit of the tile, once for the lanes' rows and once for their
/// registers.
template <class Instruction>
int load_mismatches(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  int found = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const Position at = emulator::loaded_element(lane, i, transposed);
      const int source = typename Traits::SrcLayout{}(at.row, 16 * at.column);
      found += source == typename Traits::DstLayout{}(lane, 16 * i) ? 0 : 1;
    }
  }
  return found;
}

}  // namespace

int main() {
  using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  const auto b_as_n_by_k = [](int lane, int i) {
    const Position at = emulator::b_fragment(lane, i);
    return Position{at.column, at.row};
  };
  const int found[] = {mismatches<Mma::ALayout>(8, 16, emulator::a_fragment),
                       mismatches<Mma::BLayout>(4, 8, b_as_n_by_k),
                       mismatches<Mma::CLayout>(4, 16, emulator::c_fragment),
                       load_mismatches<cute::SM75_U32x4_LDSM_N>(false),
                       load_mismatches<cute::SM75_U16x8_LDSM_T>(true)};
  std::printf("mismatches: A %d, B %d, C %d, ldmatrix %d, ldmatrix.trans %d\n", found[0], found[1],
              found[2], found[3], found[4]);
  return found[0] + found[1] + found[2] + found[3] + found[4] == 0 ? 0 : 1;
}
