/// The two GEMMs beside the activation, on Hopper. cuBLASLt's only GELU is the tanh form, and a
/// pass of our own after its GEMM moves the MLP's widest tensor twice more.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/gemm/block.cuh"
#include "kernels/reduce.cuh"

namespace vit::cuda {

template <GemmSizes kSizes, bool kMayDrop, class Formula>
struct LinearActivation {
  using Gemm = BlockGemm<kSizes, false>;
  static constexpr int kThreads = Gemm::kThreads;
  static constexpr int kSharedBytes = Gemm::kSharedBytes;
  static constexpr int kBlocksAnSm = kSizes.blocks_an_sm;

  GemmProblem problem;
  ActivationOutput<Bf16, Formula> out;

  VIT_DEVICE void operator()() const {
    for (Gemm gemm(problem); gemm.has_tile(); gemm.next_tile()) {
      Floats<8> biases[Gemm::kPanels];
      VIT_DEVICE_UNROLL for (int panel = 0; panel < Gemm::kPanels; ++panel) biases[panel] =
          out.template bias_at<8>(min(gemm.column(panel), problem.columns - 8));
      gemm.multiply();
      gemm.for_each_result([&](int unit, Index at, const Bf16* z) {
        out.template write<kMayDrop>(at, load<8>(z) + biases[unit % Gemm::kPanels]);
      });
    }
  }
};

/// dx = (dy · weight) times the derivative, and the sums of its columns over each tile's rows.
template <GemmSizes kSizes>
struct LinearActivationBackward {
  using Gemm = BlockGemm<kSizes, true>;
  static constexpr int kThreads = Gemm::kThreads;
  static constexpr int kSharedBytes = Gemm::kSharedBytes;
  static constexpr int kBlocksAnSm = kSizes.blocks_an_sm;
  static constexpr int kPanels = Gemm::kPanels;

  GemmProblem problem;
  const Bf16* derivative;
  Bf16* dx;
  float* column_sums;  // [strips of rows, N]

  VIT_DEVICE void operator()() const {
    for (Gemm gemm(problem); gemm.has_tile(); gemm.next_tile()) {
      const int row = gemm.first_row() + thread_index() / 2;
      const int column = gemm.first_column() + thread_index() % 2 * Gemm::kColumns / 2;
      if (row < problem.rows && column < problem.columns)
        prefetch(derivative + Index{row} * problem.columns + column);
      gemm.multiply();

      Stored<Bf16, 8> derivatives[Gemm::kUnits] = {};
      gemm.for_each_result([&](int unit, Index at, const Bf16*) {
        derivatives[unit] = load_stored<8>(derivative + at);
      });
      Floats<8> sums[kPanels] = {};
      gemm.for_each_result([&](int unit, Index at, const Bf16* gradient) {
        const Floats<8> values = load<8>(gradient) * derivatives[unit].floats();
        store(dx + at, values);
        sums[unit % kPanels] = sums[unit % kPanels] + values;
      });
      write_column_sums(gemm, sums);
    }
  }

  /// Each warp's four rows of sums take the place of its results.
  VIT_DEVICE void write_column_sums(const Gemm& gemm, const Floats<8> (&sums)[kPanels]) const {
    const auto row_of_sums = [&](int warp, int row) {
      return reinterpret_cast<float*>(gemm.result(warp).data) + row * Gemm::kColumns;
    };
    sync_warp();
    VIT_DEVICE_UNROLL for (int panel = 0; panel < kPanels; ++panel)
        store(row_of_sums(warp_index(), lane_index() / 8) + panel * 64 + lane_index() % 8 * 8,
              sums[panel]);
    sync_block();
    const int column = gemm.first_column() + thread_index();
    if (thread_index() >= Gemm::kColumns || column >= problem.columns) return;
    float total = 0;
    VIT_DEVICE_UNROLL for (int i = 0; i < 4 * kSizes.warps; ++i) total +=
        row_of_sums(i / 4, i % 4)[thread_index()];
    column_sums[Index{gemm.first_row() / Gemm::kRows} * problem.columns + column] = total;
  }
};

/// Whether the kernels above can take x · weight or its transpose, with another operand.
inline bool can_fuse(const Tensor& x, const Tensor& weight, const Tensor& other) {
  constexpr Index kLargest = Index{1} << 30;  // their offsets are ints
  return build().wgmma && x.dtype() == DType::bf16 && x.size() / x.dim(-1) < kLargest &&
         weight.size() < kLargest && x.dim(-1) < kLargest / 256 &&
         is_vectorizable(weight.dim(0), x, weight, other) && is_vectorizable(weight.dim(1), x);
}

/// Calls `body.operator()<kSizes>(problem, blocks)`, with large tiles unless there would be too few
/// of them for the GPU.
template <class Body>
void with_gemm(const Tensor& a, const Tensor& b, const Tensor& result, const Body& body) {
  const auto columns = static_cast<int>(result.dim(-1));
  const auto rows = static_cast<int>(result.size() / columns);
  const auto run = [&]<GemmSizes kSizes>() {
    const Index strips = ceil_div(rows, kSizes.warps * kTileRows);
    const Index tiles = strips * ceil_div(columns, kSizes.columns);
    // A block takes up to three tiles in a row, as long as each processor still gets six blocks.
    const Index length = kSizes.columns * std::clamp<Index>(tiles / (6 * gpu().processors), 1, 3);
    const Index runs = ceil_div(columns, length);
    body.template operator()<kSizes>(
        GemmProblem{elements<Bf16>(a), elements<Bf16>(b), rows, columns,
                    static_cast<int>(a.dim(-1)), static_cast<int>(length), Divisor::of(runs)},
        strips * runs);
  };
  // Small tiles, if there is not a large one for each processor.
  if (result.size() < Index{128} * 128 * gpu().processors)
    return run.template operator()<GemmSizes{4, 64, 6, 2}>();
  run.template operator()<GemmSizes{8, 128, 3, 2}>();
}

inline Activated fused_linear_activation(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                         const Epilogue& epilogue, bool keep_derivative) {
  const Tensor y = x.empty_like(x.shape().with(-1, weight.dim(0)));
  Activated out{y, keep_derivative ? y.empty_like() : Tensor{}};
  with_formula(epilogue.activation, [&]<class Formula>(Formula formula) {
    const ActivationOutput<Bf16, Formula> output(out, bias, epilogue.dropout, formula);
    with_gemm(x, weight, y, [&]<GemmSizes kSizes>(const GemmProblem& problem, Index blocks) {
      epilogue.dropout.active()
          ? launch(LinearActivation<kSizes, true, Formula>{problem, output}, blocks)
          : launch(LinearActivation<kSizes, false, Formula>{problem, output}, blocks);
    });
  });
  return out;
}

inline Tensor fused_activation_backward(const Tensor& dy, const Tensor& weight,
                                        const InputGradient& input) {
  Tensor dx = input.derivative.empty_like();
  with_gemm(dy, weight, dx, [&]<GemmSizes kSizes>(const GemmProblem& problem, Index blocks) {
    using Kernel = LinearActivationBackward<kSizes>;
    const Tensor sums =
        empty_floats({ceil_div(problem.rows, Kernel::Gemm::kRows), problem.columns}, dy);
    launch(Kernel{problem, elements<Bf16>(input.derivative), elements<Bf16>(dx), elements(sums)},
           blocks);
    add_column_sums(input.bias, sums);
  });
  return dx;
}

}  // namespace vit::cuda
