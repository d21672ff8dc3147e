// A delta net's recurrence. The matrix lies in blocks of columns, each of which stays in the core's cache for all the
// tokens. A column is one lane's chain, so a token gets the same bits in any pass.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

template <int Vectors> void update_columns(const DeltaHead& head, size_t column) {
  const size_t size = head.size;
  const float* from = head.before + column * size;
  float* to = head.after + column * size;
  for (size_t t = 0; t < size_t(head.tokens); t++, from = to) {
    const float *q = head.q + t * size, *k = head.k + t * size, *v = head.v + t * size + column;
    const float decay = head.rates[2 * t], beta = head.rates[2 * t + 1];
    F32x8 change[Vectors] = {}, output[Vectors] = {};
    for (size_t row = 0; row < size; row++) {
      if (t == 0)
        __builtin_prefetch(to + row * 8 * Vectors, 1), __builtin_prefetch(to + row * 8 * Vectors + 4 * Vectors, 1);
      MD_UNROLL for (int i = 0; i < Vectors; i++) {
        change[i] = multiply_add(load<F32x8>(from + (row * Vectors + i) * 8), splat(k[row]), change[i]);
      }
    }
    MD_UNROLL for (int i = 0; i < Vectors; i++) change[i] = (load<F32x8>(v + 8 * i) - change[i] * decay) * beta;
    for (size_t row = 0; row < size; row++) {
      const F32x8 key = splat(k[row]), query = splat(q[row]);
      MD_UNROLL for (int i = 0; i < Vectors; i++) {
        const F32x8 next = multiply_add(change[i], key, load<F32x8>(from + (row * Vectors + i) * 8) * decay);
        store(to + (row * Vectors + i) * 8, next);
        output[i] = multiply_add(next, query, output[i]);
      }
    }
    MD_UNROLL for (int i = 0; i < Vectors; i++) store(head.out + t * size + column + 8 * i, output[i]);
  }
}

void gated_delta_update(const DeltaHead& head) {
  int column = 0;
  for (; column + 32 <= head.size; column += 32) update_columns<4>(head, column);
  for (; column < head.size; column += 8) update_columns<1>(head, column);
}

}  // namespace
}  // namespace md
