// Attention for one token. Up to four queries share each pass over the keys and the values.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

// Two positions at a time, so that their eight dot products are summed across lanes together.
// The values, which come next, are fetched meanwhile.
template <int Queries> MD_INLINE void score(const Span& span, const float* q, float* scores, size_t stride) {
  const size_t size = span.head_size;
  for (int p = 0; p < span.length; p += 2) {
    const uint16_t* keys[2] = {span.keys + p * size, span.keys + lesser(p + 1, span.length - 1) * size};
    for (size_t at = 0; at < 2 * size; at += 32) {
      __builtin_prefetch(keys[0] + 1024 + at);
      __builtin_prefetch(span.values + p * size + at, 0, 2);
    }
    F32x8 sums[8] = {};
    size_t d = 0;
    for (; d + 8 <= size; d += 8) {
      const F32x8 first = load_halves(keys[0] + d), second = load_halves(keys[1] + d);
      MD_UNROLL for (int h = 0; h < Queries; h++) {
        const F32x8 query = load<F32x8>(q + h * size + d);
        sums[2 * h] += query * first;
        sums[2 * h + 1] += query * second;
      }
    }
    F32x8 dots = totals(sums);
    for (; d < size; d++) {
      MD_UNROLL for (int i = 0; i < 2 * Queries; i++) dots[i] += q[i / 2 * size + d] * half_to_float(keys[i % 2][d]);
    }
    MD_UNROLL for (int i = 0; i < 2 * Queries; i++) scores[i / 2 * stride + p + i % 2] = dots[i];
  }
}

// Turns scores into exp(score - peak), in place.
MD_INLINE void weigh(float* scores, int length, float& peak, float& sum) {
  store(scores + length, splat(-__builtin_inff()));
  F32x8 peaks = load<F32x8>(scores), sums{};
  for (int p = 8; p < length; p += 8) peaks = greater(peaks, load<F32x8>(scores + p));
  peak = highest(peaks);
  for (int p = 0; p < length; p += 8) {
    const F32x8 weights = exponential(load<F32x8>(scores + p) - peak);
    store(scores + p, weights);
    sums += weights;
  }
  sum = total(sums);
}

// Adds positions [from, to) into `8 * Vectors` columns of the output, from column d on.
template <int Queries, int Vectors>
MD_INLINE void mix(const Span& span, const float* weights, size_t stride, int from, int to, size_t d, float* out) {
  const size_t size = span.head_size;
  F32x8 sums[Queries][Vectors] = {};
  for (int p = from; p < to; p++) {
    MD_UNROLL for (int v = 0; v < Vectors; v++) {
      const F32x8 values = load_halves(span.values + p * size + d + 8 * v);
      MD_UNROLL for (int h = 0; h < Queries; h++) sums[h][v] += values * weights[h * stride + p];
    }
  }
  MD_UNROLL for (int h = 0; h < Queries; h++) {
    MD_UNROLL for (int v = 0; v < Vectors; v++) {
      float* column = out + h * size + d + 8 * v;
      store(column, load<F32x8>(column) + sums[h][v]);
    }
  }
}

template <int Queries> void attend_some(const Span& span, int first) {
  constexpr int kPositionsInL1 = 64;
  const size_t size = span.head_size, stride = span.length + 8;
  float* out = span.out + first * size;
  score<Queries>(span, span.q + first * size, span.scores, stride);
  for (int h = 0; h < Queries; h++) {
    weigh(span.scores + h * stride, span.length, span.peaks[first + h], span.totals[first + h]);
  }
  memset(out, 0, Queries * size * sizeof(float));
  for (int from = 0; from < span.length; from += kPositionsInL1) {
    const int to = lesser(from + kPositionsInL1, span.length);
    size_t d = 0;
    for (; d + 16 <= size; d += 16) mix<Queries, 2>(span, span.scores, stride, from, to, d, out);
    for (; d + 8 <= size; d += 8) mix<Queries, 1>(span, span.scores, stride, from, to, d, out);
    for (; d < size; d++) {
      for (int h = 0; h < Queries; h++) {
        for (int p = from; p < to; p++) {
          out[h * size + d] += span.scores[h * stride + p] * half_to_float(span.values[p * size + d]);
        }
      }
    }
  }
}

void attend(const Span& span) {
  static constexpr void (*kByCount[])(const Span&, int) = {
      attend_some<1>, attend_some<2>, attend_some<3>, attend_some<4>};
  for (int first = 0; first < span.queries; first += 4) kByCount[lesser(4, span.queries - first) - 1](span, first);
}

}  // namespace
}  // namespace md
