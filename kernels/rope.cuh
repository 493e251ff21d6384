/// Rotary position embedding.
#pragma once

#include "kernels/attention.cuh"

namespace vit::cuda {

/// A thread turns V pairs of one head of one token, in K and in Q.
template <class T, int V>
struct Rotate {
  HeadRows<T> q;
  HeadRows<T> k;
  const float* table;
  int prefix;
  int half;  // of the head size
  int pairs_a_token;
  bool interleaved;
  float direction;

  /// `first` and `second` hold the pairs one after the other, or else their two halves.
  VIT_DEVICE void turn(T* first, T* second, const Floats<V>& cosine, const Floats<V>& sine) const {
    Floats<V> x[2] = {load<V>(first), load<V>(second)};
    const auto turn_pair = [&](int pair, float& a, float& b) {
      const float turned = a * cosine[pair] - b * sine[pair];
      b = a * sine[pair] + b * cosine[pair];
      a = turned;
    };
    if (interleaved) {
      VIT_DEVICE_UNROLL for (int i = 0; i < 2 * V; i += 2)
          turn_pair(i / 2, x[i / V][i % V], x[(i + 1) / V][(i + 1) % V]);
    } else {
      VIT_DEVICE_UNROLL for (int i = 0; i < V; ++i) turn_pair(i, x[0][i], x[1][i]);
    }
    store(first, x[0]);
    store(second, x[1]);
  }

  VIT_DEVICE void operator()(Index item) const {
    const Index row = item * V / pairs_a_token;
    const Index sample = row / k.rows;
    const auto token = static_cast<int>(row - sample * k.rows);
    if (token < prefix) return;
    const auto pair = static_cast<int>(item * V - row * pairs_a_token);
    const int in_head = pair % half;
    const float* angles = table + Index{token - prefix} * 2 * half + in_head;
    const Floats<V> cosine = load<V>(angles);
    const Floats<V> sine = load<V>(angles + half) * direction;

    const auto turn_in = [&](const HeadRows<T>& x) {
      T* first =
          x.data + (sample * x.rows + token) * x.stride + 2 * pair - (interleaved ? 0 : in_head);
      turn(first, first + (interleaved ? V : half), cosine, sine);
    };
    turn_in(k);
    if (token < q.rows) turn_in(q);
  }
};

inline void rope(const QkvViews& qkv, const Rope& angles) {
  SideStreams::join_all();
  const Tensor& q = qkv.q.tensor;
  const Tensor& k = qkv.k.tensor;
  const Index half = angles.table.dim(1) / 2;
  bool aligned = true;
  for (const Index columns : {half, qkv.q.first, qkv.k.first, q.dim(2), k.dim(2)})
    aligned = aligned && is_vectorizable(columns, q, k, angles.table);
  with_vectors(k, aligned, [&]<class T, int V>() {
    for_each(qkv.batch() * qkv.keys() * qkv.width / (2 * V),
             Rotate<T, V>{head_rows<T>(q, qkv.q.first), head_rows<T>(k, qkv.k.first),
                          elements(angles.table), static_cast<int>(angles.prefix),
                          static_cast<int>(half), static_cast<int>(qkv.width / 2),
                          angles.interleaved, angles.inverse ? -1.0F : 1.0F});
  });
}

inline void add_rope_ops(Backend& ops) { ops.rope = rope; }

}  // namespace vit::cuda
