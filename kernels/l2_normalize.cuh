/// y = x / max(‖x‖, kLeastNorm), over each row.
#pragma once

#include "kernels/vector.cuh"
#include "kernels/warp.cuh"
#include "vit/core/backend.hpp"

namespace vit::cuda {

/// A warp takes one row. It writes y if `dy` is null, and else dx = (dy - y (y · dy)) / ‖x‖. Below
/// the least norm the divisor is a constant.
template <class T>
struct L2Normalize {
  T* out;
  const T* x;
  const T* dy;
  Index width;

  VIT_DEVICE float dot_with_x(const T* other, Index first) const {
    float sum = 0;
    for (Index at = first + lane_index(); at < first + width; at += kWarp)
      sum += static_cast<float>(x[at]) * static_cast<float>(other[at]);
    return sum_of_lanes(sum);
  }

  VIT_DEVICE void operator()(Index row) const {
    const Index first = row * width;
    const float norm = sqrtf(dot_with_x(x, first));
    const bool is_tiny = norm < kLeastNorm;
    const float scale = 1 / (is_tiny ? kLeastNorm : norm);
    const float along = dy == nullptr || is_tiny ? 0 : dot_with_x(dy, first) * scale * scale;
    for (Index at = first + lane_index(); at < first + width; at += kWarp) {
      const Floats<1> value = load<1>(x + at);
      store(out + at, (dy == nullptr ? value : load<1>(dy + at) + value * -along) * scale);
    }
  }
};

inline Tensor run_l2_normalize(const Tensor& dy, const Tensor& x) {
  Tensor out = x.empty_like();
  with_type(x, [&]<class T>() {
    for_each<kWarp>(x.size() / x.dim(-1),
                    L2Normalize<T>{elements<T>(out), elements<T>(x), elements<T>(dy), x.dim(-1)});
  });
  return out;
}

inline void add_l2_normalize_ops(Backend& ops) {
  ops.l2_normalize = [](const Tensor& x) { return run_l2_normalize({}, x); };
  ops.l2_normalize_backward = run_l2_normalize;
}

}  // namespace vit::cuda
