/// Which elements a lane holds in `mma.m16n8k16` and `ldmatrix`, as the PTX manual gives them.
/// A register holds two 16-bit elements; `i` counts a lane's elements across its registers.
#pragma once

#include <cstdint>
#include <cstring>

namespace emulator {

inline float bf16_element(const std::uint32_t* registers, int i) {
  const std::uint32_t bits = i % 2 == 0 ? registers[i / 2] << 16 : registers[i / 2] & 0xffff0000U;
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

struct Position {
  int row;
  int column;
};

/// In a [16, 16].
constexpr Position a_fragment(int lane, int i) {
  return {lane / 4 + 8 * (i / 2 % 2), 2 * (lane % 4) + i % 2 + 8 * (i / 4)};
}

/// In b [16, 8].
constexpr Position b_fragment(int lane, int i) {
  return {2 * (lane % 4) + i % 2 + 8 * (i / 2), lane / 4};
}

/// In c [16, 8].
constexpr Position c_fragment(int lane, int i) {
  return {lane / 4 + 8 * (i / 2), 2 * (lane % 4) + i % 2};
}

/// In the [32, 8] whose row r is at the address that lane r gives.
constexpr Position loaded_element(int lane, int i, bool transposed) {
  const int across = 2 * (lane % 4) + i % 2;
  return transposed ? Position{i / 2 * 8 + across, lane / 4}
                    : Position{i / 2 * 8 + lane / 4, across};
}

}  // namespace emulator
