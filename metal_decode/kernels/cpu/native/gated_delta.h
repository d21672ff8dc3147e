// The Gated DeltaNet recurrence. The state matrix is stored in blocks of columns, and a block stays in the core's
// cache for all the tokens. One SIMD lane accumulates each column, which makes the result batch-invariant.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

// Updates the columns that `Count` values of type V hold. V is a vector, or a float for the last few columns.
template <class V, int Count> void update_columns(const DeltaHead& head, size_t column) {
  constexpr size_t kWidth = sizeof(V) / sizeof(float), kColumns = Count * kWidth;
  const size_t dim = head.head_dim;
  const float* from = head.before + column * dim;
  float* to = head.after + column * dim;
  for (size_t t = 0; t < size_t(head.tokens); t++, from = to) {
    const float *q = head.q + t * dim, *k = head.k + t * dim, *v = head.v + t * dim + column;
    const float decay = head.gates[2 * t], beta = head.gates[2 * t + 1];
    V delta[Count] = {}, output[Count] = {};
    for (size_t row = 0; row < dim; row++) {
      for (size_t at = 0; t == 0 && at < kColumns; at += 16) __builtin_prefetch(to + row * kColumns + at, 1);
      const V key = k[row] - V{};
      MD_UNROLL for (int i = 0; i < Count; i++) {
        delta[i] = multiply_add(load<V>(from + row * kColumns + i * kWidth), key, delta[i]);
      }
    }
    MD_UNROLL for (int i = 0; i < Count; i++) delta[i] = (load<V>(v + i * kWidth) - delta[i] * decay) * beta;
    for (size_t row = 0; row < dim; row++) {
      const V key = k[row] - V{}, query = q[row] - V{};
      MD_UNROLL for (int i = 0; i < Count; i++) {
        const V next = multiply_add(delta[i], key, load<V>(from + row * kColumns + i * kWidth) * decay);
        store(to + row * kColumns + i * kWidth, next);
        output[i] = multiply_add(next, query, output[i]);
      }
    }
    MD_UNROLL for (int i = 0; i < Count; i++) store(head.out + t * dim + column + i * kWidth, output[i]);
  }
}

void gated_delta_update(const DeltaHead& head) {
  int column = 0;
  for (; column + 4 * kLanes <= head.head_dim; column += 4 * kLanes) update_columns<F32xN, 4>(head, column);
  for (; column + kLanes <= head.head_dim; column += kLanes) update_columns<F32xN, 1>(head, column);
  for (; column < head.head_dim; column++) update_columns<float, 1>(head, column);
}

}  // namespace
}  // namespace md
