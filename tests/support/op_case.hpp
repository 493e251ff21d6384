/// What the tests of single ops share.
#pragma once

#include "support/reference.hpp"

namespace vit::test {

/// One seeded case: sizes, tensors, a mask and a thread count.
class Case {
 public:
  explicit Case(int seed)
      : random_(RandomKey{static_cast<std::uint64_t>(seed)}), threads_(1 + seed % 3) {
    manual_seed(seed);
    device_.release_cached_memory();  // the emulator fills fresh memory with NaNs
  }

  /// From 1 to `most`; as often as not, at the edge of a register.
  Index size(Index most) {
    const Index any = 1 + random_.below(most);
    return flip() ? any : std::clamp<Index>(any / 16 * 16 + random_.below(3) - 1, 1, most);
  }

  bool flip() { return random_.below(2) == 0; }

  DropoutMask mask() {
    return flip() ? DropoutMask{}
                  : DropoutMask{0.25F, flip() ? 0.3F : 0.0F, next_random_key(), size(9)};
  }

  /// Activations, in the test's precision.
  static Tensor randn(const Shape& shape) {
    return on_device(Tensor::randn(shape), test_precision());
  }
  static Tensor parameter(const Shape& shape) { return on_device(Tensor::randn(shape)); }
  const Backend& ops() const { return device_.backend(); }

 private:
  Random random_;
  ScopedThreads threads_;
  Device device_ = test_device();
};

/// In bf16 an op may round three times: an operand, a value on the way, and its result.
inline void check_op(const Tensor& actual, const Doubles& expected, double roundings,
                     double least_scale = 0) {
  check_close(actual, expected, roundings + bf16_roundings(3), least_scale);
}

/// One head of one sample.
struct HeadOf {
  Index sample, head, size;

  reference::Matrix operator()(const ColumnView& view) const {
    const reference::Matrix all = reference::Matrix::of(view.tensor.slice(sample, sample + 1));
    return reference::Matrix::from(
        all.rows, size, [&](Index i, Index j) { return all(i, view.first + head * size + j); });
  }
};

inline Tensor as_tensor(const reference::Matrix& matrix) {
  return Tensor::from(std::vector<float>(matrix.values.begin(), matrix.values.end()));
}

}  // namespace vit::test
