// The Gated DeltaNet recurrence. The state matrix is stored in blocks of columns, and a block stays in the core's
// cache for all the tokens. One SIMD lane accumulates each column, which makes the result batch-invariant.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

template <int Vectors> void update_columns(const DeltaHead& head, size_t column) {
  const size_t dim = head.head_dim;
  const float* from = head.before + column * dim;
  float* to = head.after + column * dim;
  for (size_t t = 0; t < size_t(head.tokens); t++, from = to) {
    const float *q = head.q + t * dim, *k = head.k + t * dim, *v = head.v + t * dim + column;
    const float decay = head.gates[2 * t], beta = head.gates[2 * t + 1];
    F32x8 delta[Vectors] = {}, output[Vectors] = {};
    for (size_t row = 0; row < dim; row++) {
      if (t == 0)
        __builtin_prefetch(to + row * 8 * Vectors, 1), __builtin_prefetch(to + row * 8 * Vectors + 4 * Vectors, 1);
      MD_UNROLL for (int i = 0; i < Vectors; i++) {
        delta[i] = multiply_add(load<F32x8>(from + (row * Vectors + i) * 8), splat(k[row]), delta[i]);
      }
    }
    MD_UNROLL for (int i = 0; i < Vectors; i++) delta[i] = (load<F32x8>(v + 8 * i) - delta[i] * decay) * beta;
    for (size_t row = 0; row < dim; row++) {
      const F32x8 key = splat(k[row]), query = splat(q[row]);
      MD_UNROLL for (int i = 0; i < Vectors; i++) {
        const F32x8 next = multiply_add(delta[i], key, load<F32x8>(from + (row * Vectors + i) * 8) * decay);
        store(to + (row * Vectors + i) * 8, next);
        output[i] = multiply_add(next, query, output[i]);
      }
    }
    MD_UNROLL for (int i = 0; i < Vectors; i++) store(head.out + t * dim + column + 8 * i, output[i]);
  }
}

void gated_delta_update(const DeltaHead& head) {
  int column = 0;
  for (; column + 32 <= head.head_dim; column += 32) update_columns<4>(head, column);
  for (; column < head.head_dim; column += 8) update_columns<1>(head, column);
}

}  // namespace
}  // namespace md
