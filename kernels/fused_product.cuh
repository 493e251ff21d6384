/// The two products that GELU follows, with Hopper's `wgmma`. cuBLASLt has only the tanh form as an
/// epilogue, and a pass of our own after its product moves the MLP's widest tensor twice more.
#pragma once

#include "kernels/gelu.cuh"
#include "kernels/reduce.cuh"
#include "kernels/tile_products.cuh"

namespace vit::cuda {

struct ProductSizes {
  int warps;  ///< each has 16 rows of the result
  int columns;
  int stages;
  int blocks_an_sm;
};

/// One block's part of a [M, K] · bᵀ, with b [N, K]; or with kAlongRows of a · b, with b [K, N].
template <ProductSizes kSizes, bool kAlongRows>
class BlockProduct {
 public:
  static constexpr int kThreads = kSizes.warps * kWarp;
  static constexpr int kRows = kSizes.warps * kTileRows;
  static constexpr int kColumns = kSizes.columns;
  static constexpr int kStages = kSizes.stages;
  static constexpr int kDepth = 64;
  static constexpr int kPanels = kColumns / 64;
  static constexpr int kStageSize = (kRows + kColumns) * kDepth;
  static constexpr int kSharedBytes = kStages * kStageSize * sizeof(Bf16);
  static constexpr int kUnits = kTileRows * kColumns / 8 / kWarp;  ///< of a lane
  static_assert(kRows * kColumns <= kStages * kStageSize);

  static Index blocks(Index rows, Index columns) {
    return ceil_div(rows, kRows) * ceil_div(columns, kColumns);
  }

  VIT_DEVICE BlockProduct(const GlobalRows<Bf16>& a, const GlobalRows<Bf16>& b)
      : columns_(kAlongRows ? b.columns : b.rows) {
    const unsigned across = (columns_ + kColumns - 1) / kColumns;
    first_row_ = block_index() / across * kRows;
    first_column_ = block_index() % across * kColumns;
    a_ = {a.data + Index{first_row_} * a.stride, a.rows - first_row_, a.columns, a.stride, true};
    b_ = kAlongRows ? b.from(0, first_column_) : b.from(first_column_);
    b_.aligned = true;
    VIT_DEVICE_LOOP for (int step = 0; step < kStages - 1; ++step) fetch_step(step);
  }

  VIT_DEVICE int first_row() const { return first_row_; }
  VIT_DEVICE int first_column() const { return first_column_; }

  /// Leaves the result in shared memory, rounded as cuBLASLt's would be.
  VIT_DEVICE void multiply() const {
    Tile<kColumns> sums;
    const int group_row = uniform_warp_index() / 4 * 4 * kTileRows;
    VIT_DEVICE_LOOP for (int step = 0; step * kDepth < a_.columns; ++step) {
      wait_for_copies<kStages - 2>();
      publish_to_products();
      sync_block();
      const auto a = a_of(step).from(group_row);
      const auto b = b_of(step);
      begin_products();
      VIT_DEVICE_UNROLL for (int k = 0; k < kDepth; k += 16) {
        group_product<kAlongRows>(sums.values, a.descriptor(k),
                                  kAlongRows ? b.from(k).descriptor() : b.descriptor(k),
                                  step + k > 0);
      }
      commit_products();
      fetch_step(step + kStages - 1);
      GroupCores::finish(sums);
    }
    sync_block();
    put(result(), sums);
  }

  /// The first of the lane's 8 columns in a panel of 64.
  VIT_DEVICE int column(int panel) const {
    return first_column_ + panel * 64 + result().column_of(lane_index());
  }

  /// Calls `visit(unit, at, results)` for the lane's units of 8 elements that are real: `unit`
  /// counts them, panel after panel in each row, and `at` is the place in the whole [M, N].
  template <class Visit>
  VIT_DEVICE void for_each_result(const Visit& visit) const {
    constexpr int kRowsAtOnce = kWarp / 8;
    const int own_row = result().row_of(lane_index());
    const int row = warp_index() * kTileRows + own_row;
    const Index start = Index{first_row_ + row} * columns_ + column(0);
    VIT_DEVICE_UNROLL for (int unit = 0; unit < kUnits; ++unit) {
      const int down = unit / kPanels * kRowsAtOnce;
      const int panel = unit % kPanels;
      if (row + down >= a_.rows || column(panel) >= columns_) continue;
      visit(unit, start + (down * columns_ + panel * 64),
            result().at(own_row + down, column(panel) - first_column_));
    }
  }

  static VIT_DEVICE SharedRows<Bf16, kColumns> result() {
    return SharedRows<Bf16, kColumns>{stage(0)}.from(warp_index() * kTileRows);
  }

 private:
  static VIT_DEVICE Bf16* stage(unsigned step) {
    return reinterpret_cast<Bf16*>(shared_memory()) + step % kStages * kStageSize;
  }
  static VIT_DEVICE SharedRows<Bf16, kDepth> a_of(int step) { return {stage(step)}; }
  static VIT_DEVICE SharedRows<Bf16, kAlongRows ? kColumns : kDepth> b_of(int step) {
    return {stage(step) + kRows * kDepth};
  }

  VIT_DEVICE void fetch_step(int step) const {
    const int k = step * kDepth;
    if (k < a_.columns) {
      fetch<kRows, kThreads>(a_of(step), a_.from(0, k));
      fetch<kAlongRows ? kDepth : kColumns, kThreads>(b_of(step),
                                                      kAlongRows ? b_.from(k) : b_.from(0, k));
    }
    commit_copies();
  }

  GlobalRows<Bf16> a_;
  GlobalRows<Bf16> b_;
  int columns_;
  int first_row_;
  int first_column_;
};

template <ProductSizes kSizes, bool kMayDrop>
struct LinearGelu {
  using Product = BlockProduct<kSizes, false>;
  static constexpr int kThreads = Product::kThreads;
  static constexpr int kSharedBytes = Product::kSharedBytes;
  static constexpr int kBlocksAnSm = kSizes.blocks_an_sm;

  GlobalRows<Bf16> x;
  GlobalRows<Bf16> weight;
  GeluOutput<Bf16> out;

  VIT_DEVICE void operator()() const {
    const Product product(x, weight);
    Floats<8> biases[Product::kPanels];
    VIT_DEVICE_UNROLL for (int panel = 0; panel < Product::kPanels; ++panel) biases[panel] =
        out.template bias_at<8>(product.column(panel) < weight.rows ? product.column(panel) : 0);
    product.multiply();
    product.for_each_result([&](int unit, Index at, const Bf16* z) {
      out.template write<kMayDrop>(at, load<8>(z) + biases[unit % Product::kPanels]);
    });
  }
};

/// dx = (dy · weight) times the slope, and the sums of its columns over each block's rows.
template <ProductSizes kSizes>
struct LinearGeluBackward {
  using Product = BlockProduct<kSizes, true>;
  static constexpr int kThreads = Product::kThreads;
  static constexpr int kSharedBytes = Product::kSharedBytes;
  static constexpr int kBlocksAnSm = kSizes.blocks_an_sm;
  static constexpr int kPanels = Product::kPanels;

  GlobalRows<Bf16> dy;
  GlobalRows<Bf16> weight;
  const Bf16* slope;
  Bf16* dx;
  float* column_sums;  // [strips of rows, N]

  VIT_DEVICE void operator()() const {
    const Product product(dy, weight);
    Stored<Bf16, 8> slopes[Product::kUnits];  // asked for now, so that they come meanwhile
    product.for_each_result(
        [&](int unit, Index at, const Bf16*) { slopes[unit] = load_stored<8>(slope + at); });
    product.multiply();
    Floats<8> sums[kPanels] = {};
    product.for_each_result([&](int unit, Index at, const Bf16* gradient) {
      const Floats<8> values = load<8>(gradient) * slopes[unit].floats();
      store(dx + at, values);
      sums[unit % kPanels] = sums[unit % kPanels] + values;
    });

    // Each warp's four rows of sums take the place of its results.
    sync_warp();
    auto* of_warp = reinterpret_cast<float*>(product.result().data);
    VIT_DEVICE_UNROLL for (int panel = 0; panel < kPanels; ++panel)
        store(of_warp + lane_index() / 8 * Product::kColumns + panel * 64 + lane_index() % 8 * 8,
              sums[panel]);
    sync_block();
    const int column = product.first_column() + thread_index();
    if (thread_index() >= Product::kColumns || column >= weight.columns) return;
    const float* all = reinterpret_cast<float*>(shared_memory()) + thread_index();
    float total = 0;
    VIT_DEVICE_UNROLL for (int i = 0; i < 4 * kSizes.warps; ++i) total +=
        all[(i / 4 * 8 + i % 4) * Product::kColumns];
    column_sums[Index{product.first_row() / Product::kRows} * weight.columns + column] = total;
  }
};

/// Whether the kernels above can take x · weight or its transpose, with another operand.
inline bool can_fuse(const Tensor& x, const Tensor& weight, const Tensor& other) {
  constexpr Index kLargest = Index{1} << 30;  // their offsets are ints
  return build().group_products && x.dtype() == DType::bf16 && x.size() / x.dim(-1) < kLargest &&
         weight.size() < kLargest && is_vectorizable(weight.dim(0), x, weight, other) &&
         is_vectorizable(weight.dim(1), x);
}

/// Large tiles, unless there would be too few of them for the card.
template <class Body>
void with_product_sizes(const Tensor& result, const Body& body) {
  if (result.size() < Index{128 * 128} * card().processors)
    return body.template operator()<ProductSizes{4, 64, 6, 2}>();
  body.template operator()<ProductSizes{8, 128, 3, 2}>();
}

inline GlobalRows<Bf16> matrix_of(const Tensor& x) {
  const auto width = static_cast<int>(x.dim(-1));
  return {elements<Bf16>(x), static_cast<int>(x.size() / width), width, width, true};
}

inline Activated fused_linear_gelu(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                   const DropoutMask& mask, bool keep_slope) {
  const Tensor y = x.empty_like(x.shape().with(-1, weight.dim(0)));
  Activated out{y, keep_slope ? y.empty_like() : Tensor{}};
  const auto run = [&]<class Kernel>() {
    launch(Kernel{matrix_of(x), matrix_of(weight), GeluOutput<Bf16>::of(out, bias, mask)},
           Kernel::Product::blocks(x.size() / x.dim(-1), weight.dim(0)));
  };
  with_product_sizes(y, [&]<ProductSizes kSizes>() {
    mask.active() ? run.template operator()<LinearGelu<kSizes, true>>()
                  : run.template operator()<LinearGelu<kSizes, false>>();
  });
  return out;
}

inline Tensor fused_gelu_backward(const Tensor& dy, const Tensor& weight,
                                  const InputGradient& input) {
  Tensor dx = input.slope.empty_like();
  const Index rows = dy.size() / dy.dim(-1);
  with_product_sizes(dx, [&]<ProductSizes kSizes>() {
    using Kernel = LinearGeluBackward<kSizes>;
    const Tensor sums = empty_floats({ceil_div(rows, Kernel::Product::kRows), weight.dim(1)}, dy);
    launch(Kernel{matrix_of(dy), matrix_of(weight), elements<Bf16>(input.slope), elements<Bf16>(dx),
                  elements(sums)},
           Kernel::Product::blocks(rows, weight.dim(1)));
    add_column_sums(input.bias, sums);
  });
  return dx;
}

}  // namespace vit::cuda
