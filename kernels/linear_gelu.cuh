/// The two products beside GELU, on Hopper. cuBLASLt has only the tanh form as an epilogue, and a
/// pass of our own after its product moves the MLP's widest tensor twice more.
#pragma once

#include "kernels/block_product.cuh"
#include "kernels/divisor.cuh"
#include "kernels/gelu.cuh"
#include "kernels/reduce.cuh"
#include "kernels/warp.cuh"

namespace vit::cuda {

template <ProductSizes kSizes, bool kMayDrop>
struct LinearGelu {
  using Product = BlockProduct<kSizes, false>;
  static constexpr int kThreads = Product::kThreads;
  static constexpr int kSharedBytes = Product::kSharedBytes;
  static constexpr int kBlocksAnSm = kSizes.blocks_an_sm;

  ProductProblem problem;
  GeluOutput<Bf16> out;

  VIT_DEVICE void operator()() const {
    for (Product product(problem); product.has_tile(); product.next_tile()) {
      Floats<8> biases[Product::kPanels];
      VIT_DEVICE_UNROLL for (int panel = 0; panel < Product::kPanels; ++panel) biases[panel] =
          out.template bias_at<8>(min(product.column(panel), problem.columns - 8));
      product.multiply();
      product.for_each_result([&](int unit, Index at, const Bf16* z) {
        out.template write<kMayDrop>(at, load<8>(z) + biases[unit % Product::kPanels]);
      });
    }
  }
};

/// dx = (dy · weight) times the slope, and the sums of its columns over each tile's rows.
template <ProductSizes kSizes>
struct LinearGeluBackward {
  using Product = BlockProduct<kSizes, true>;
  static constexpr int kThreads = Product::kThreads;
  static constexpr int kSharedBytes = Product::kSharedBytes;
  static constexpr int kBlocksAnSm = kSizes.blocks_an_sm;
  static constexpr int kPanels = Product::kPanels;

  ProductProblem problem;
  const Bf16* slope;
  Bf16* dx;
  float* column_sums;  // [strips of rows, N]

  VIT_DEVICE void operator()() const {
    for (Product product(problem); product.has_tile(); product.next_tile()) {
      const int row = product.first_row() + thread_index() / 2;
      const int column = product.first_column() + thread_index() % 2 * Product::kColumns / 2;
      if (row < problem.rows && column < problem.columns)
        prefetch(slope + Index{row} * problem.columns + column);
      product.multiply();

      Stored<Bf16, 8> slopes[Product::kUnits] = {};
      product.for_each_result(
          [&](int unit, Index at, const Bf16*) { slopes[unit] = load_stored<8>(slope + at); });
      Floats<8> sums[kPanels] = {};
      product.for_each_result([&](int unit, Index at, const Bf16* gradient) {
        const Floats<8> values = load<8>(gradient) * slopes[unit].floats();
        store(dx + at, values);
        sums[unit % kPanels] = sums[unit % kPanels] + values;
      });
      write_column_sums(product, sums);
    }
  }

  /// Each warp's four rows of sums take the place of its results.
  VIT_DEVICE void write_column_sums(const Product& product,
                                    const Floats<8> (&sums)[kPanels]) const {
    const auto row_of_sums = [&](int warp, int row) {
      return reinterpret_cast<float*>(product.result(warp).data) + row * Product::kColumns;
    };
    sync_warp();
    VIT_DEVICE_UNROLL for (int panel = 0; panel < kPanels; ++panel)
        store(row_of_sums(warp_index(), lane_index() / 8) + panel * 64 + lane_index() % 8 * 8,
              sums[panel]);
    sync_block();
    const int column = product.first_column() + thread_index();
    if (thread_index() >= Product::kColumns || column >= problem.columns) return;
    float total = 0;
    VIT_DEVICE_UNROLL for (int i = 0; i < 4 * kSizes.warps; ++i) total +=
        row_of_sums(i / 4, i % 4)[thread_index()];
    column_sums[Index{product.first_row() / Product::kRows} * problem.columns + column] = total;
  }
};

/// Whether the kernels above can take x · weight or its transpose, with another operand.
inline bool can_fuse(const Tensor& x, const Tensor& weight, const Tensor& other) {
  constexpr Index kLargest = Index{1} << 30;  // their offsets are ints
  return build().group_products && x.dtype() == DType::bf16 && x.size() / x.dim(-1) < kLargest &&
         weight.size() < kLargest && x.dim(-1) < kLargest / 256 &&
         is_vectorizable(weight.dim(0), x, weight, other) && is_vectorizable(weight.dim(1), x);
}

/// Calls `body.operator()<kSizes>(problem, blocks)`, with large tiles unless there would be too few
/// of them for the card.
template <class Body>
void with_product(const Tensor& a, const Tensor& b, const Tensor& result, const Body& body) {
  const auto columns = static_cast<int>(result.dim(-1));
  const auto rows = static_cast<int>(result.size() / columns);
  const auto run = [&]<ProductSizes kSizes>() {
    const Index strips = ceil_div(rows, kSizes.warps * kTileRows);
    const Index tiles = strips * ceil_div(columns, kSizes.columns);
    // A block takes up to three tiles in a row, as long as each processor still gets six blocks.
    const Index length = kSizes.columns * std::clamp<Index>(tiles / (6 * card().processors), 1, 3);
    const Index runs = ceil_div(columns, length);
    body.template operator()<kSizes>(
        ProductProblem{elements<Bf16>(a), elements<Bf16>(b), rows, columns,
                       static_cast<int>(a.dim(-1)), static_cast<int>(length), Divisor::of(runs)},
        strips * runs);
  };
  // Small tiles, if there is not a large one for each processor.
  if (result.size() < Index{128} * 128 * card().processors)
    return run.template operator()<ProductSizes{4, 64, 6, 2}>();
  run.template operator()<ProductSizes{8, 128, 3, 2}>();
}

inline Activated fused_linear_gelu(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                   const DropoutMask& mask, bool keep_slope) {
  const Tensor y = x.empty_like(x.shape().with(-1, weight.dim(0)));
  Activated out{y, keep_slope ? y.empty_like() : Tensor{}};
  const auto output = GeluOutput<Bf16>::of(out, bias, mask);
  with_product(x, weight, y, [&]<ProductSizes kSizes>(const ProductProblem& problem, Index blocks) {
    mask.active() ? launch(LinearGelu<kSizes, true>{problem, output}, blocks)
                  : launch(LinearGelu<kSizes, false>{problem, output}, blocks);
  });
  return out;
}

inline Tensor fused_gelu_backward(const Tensor& dy, const Tensor& weight,
                                  const InputGradient& input) {
  Tensor dx = input.slope.empty_like();
  with_product(
      dy, weight, dx, [&]<ProductSizes kSizes>(const ProductProblem& problem, Index blocks) {
        using Kernel = LinearGeluBackward<kSizes>;
        const Tensor sums =
            empty_floats({ceil_div(problem.rows, Kernel::Product::kRows), problem.columns}, dy);
        launch(Kernel{problem, elements<Bf16>(input.slope), elements<Bf16>(dx), elements(sums)},
               blocks);
        add_column_sums(input.bias, sums);
      });
  return dx;
}

}  // namespace vit::cuda
