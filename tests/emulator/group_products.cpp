// Hopper's `wgmma`, with the swizzled layouts of shared memory that its descriptors name.

#include <memory>

#include "emulator.hpp"
#include "fragments.hpp"

namespace emulator {
namespace {

/// Element (outer, k) of an operand. Normally k runs along a row in memory; else `outer` does.
float shared_element(std::uint64_t descriptor, int outer, int k, bool k_down_the_rows) {
  const auto field = [&](int shift) { return 16 * (descriptor >> shift & 0x3fff); };
  expect(descriptor >> 62 != 0, "a descriptor has no swizzle, which is not emulated");
  const std::uint64_t row_bytes = 256 >> (descriptor >> 62);
  const std::uint64_t row = k_down_the_rows ? k : outer;
  const std::uint64_t byte = std::uint64_t{2} * (k_down_the_rows ? outer : k);
  std::uint64_t at = field(0) + row / 8 * field(32) + row % 8 * row_bytes +
                     byte / row_bytes * field(16) + byte % row_bytes;
  at ^= at / 128 % (row_bytes / 16) * 16;
  expect(is_shared_memory(shared_memory() + at, 2), "a product reads outside shared memory");
  expect(!unpublished_units()[at / 16], "a product reads a copy that was not published to it");
  std::uint32_t bits = 0;
  std::memcpy(&bits, shared_memory() + at, 2);
  return bf16_element(&bits, 0);
}

/// One warp's share of a product. The first lane that waits for it does the arithmetic for all.
struct WarpProduct {
  GroupProduct product;
  int first_row;
  float left[16][16];
  float sums[16][128];
  bool done = false;

  void multiply() {
    if (std::exchange(done, true)) return;
    for (int i = 0; product.a == nullptr && i < 16 * 16; ++i)
      left[i / 16][i % 16] =
          shared_element(product.a_descriptor, first_row + i / 16, i % 16, false);
    for (int column = 0; column < product.columns; ++column) {
      for (int k = 0; k < 16; ++k) {
        const float right = shared_element(product.b_descriptor, column, k, product.b_along_rows);
        for (int row = 0; row < 16; ++row) sums[row][column] += left[row][k] * right;
      }
    }
  }
};

struct Operands {
  const GroupProduct& product;
  int thread;
  std::shared_ptr<WarpProduct> shared;
};

void gather(void* const (&lanes)[kWarp]) {
  const auto& first = *static_cast<Operands*>(lanes[0]);
  const auto shared = std::make_shared<WarpProduct>(
      WarpProduct{first.product, first.thread / kWarp % 4 * 16, {}, {}});
  for (int lane = 0; lane < kWarp; ++lane) {
    auto& own = *static_cast<Operands*>(lanes[lane]);
    expect(own.product.a_descriptor == first.product.a_descriptor &&
               own.product.b_descriptor == first.product.b_descriptor,
           "the lanes of a warp give different descriptors");
    own.shared = shared;
    for (int i = 0; own.product.a != nullptr && i < 8; ++i) {
      const Position at = a_fragment(lane, i);
      shared->left[at.row][at.column] = bf16_element(own.product.a, i);
    }
  }
}

}  // namespace

void publish_to_products() {
  for (const std::size_t unit : std::exchange(in_flight().unpublished, {}))
    unpublished_units()[unit] = false;
}

void begin_products() {
  expect(has_group_products(), "this card has no wgmma");
  in_flight().may_multiply = true;
  ++in_flight().products_begun;
}

void group_product(const GroupProduct& product) {
  expect(in_flight().may_multiply, "a product has no fence before it");
  Operands own{product, thread_index(), nullptr};
  run_with_warp(gather, &own);
  in_flight().products.add([product, shared = own.shared] {
    shared->multiply();
    for (int i = 0; i < product.columns / 2; ++i) {
      const Position at = c_fragment(thread_index() % kWarp, i % 4);
      float& sum = product.c[i / 4][i % 4];
      sum = (product.add ? sum : 0) + shared->sums[at.row][i / 4 * 8 + at.column];
    }
  });
}

void commit_products() {
  in_flight().may_multiply = false;
  in_flight().products.commit();
}

void wait_for_products(int pending) { in_flight().products.finish_all_but(pending); }

}  // namespace emulator
