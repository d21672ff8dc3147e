// Attention over one span of the cache. A score is one lane's chain over the head, and an output one lane's chain
// over the positions, so a query gets the same bits alone as with others.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

using Scores = float[kSpanPositions];

// `Blocks` blocks of keys, from position `from` on. The values, which come next, are fetched meanwhile.
template <int Queries, int Blocks> MD_INLINE void score(const Span& span, int from, Scores* scores) {
  const size_t size = span.head_size, block_size = size * kKeyBlock;
  const uint16_t *keys = span.keys + from * size, *values = span.values + from * size;
  F32x8 sums[Queries][2 * Blocks] = {};
  for (size_t d = 0; d < size; d++) {
    if (d * Blocks % 2 == 0) {
      __builtin_prefetch(keys + Blocks * (block_size + d * kKeyBlock));
      __builtin_prefetch(values + Blocks * d * kKeyBlock, 0, 2);
    }
    MD_UNROLL for (int v = 0; v < 2 * Blocks; v++) {
      const F32x8 key = load_halves(keys + v / 2 * block_size + d * kKeyBlock + v % 2 * 8);
      MD_UNROLL for (int i = 0; i < Queries; i++) sums[i][v] = multiply_add(key, splat(span.q[i][d]), sums[i][v]);
    }
  }
  MD_UNROLL for (int i = 0; i < Queries; i++) {
    MD_UNROLL for (int v = 0; v < 2 * Blocks; v++) store(scores[i] + from + 8 * v, sums[i][v]);
  }
}

// Turns the scores from `skip` to `length` into exp(score - peak), and the others from `first` to `longest` into zeros.
MD_INLINE void weigh(float* scores, int first, int skip, int length, int longest, float* peak_and_total) {
  const auto seen = [=](int p) { return U32x8{0, 1, 2, 3, 4, 5, 6, 7} + uint32_t(p - skip) < uint32_t(length - skip); };
  F32x8 peaks = splat(-__builtin_inff()), sums{};
  for (int p = first; p < length; p += 8) peaks = seen(p) ? greater(peaks, load<F32x8>(scores + p)) : peaks;
  const float peak = highest(peaks);
  for (int p = first; p < longest; p += 8) {
    const F32x8 weights = seen(p) ? exponential(load<F32x8>(scores + p) - peak) : F32x8{};
    store(scores + p, weights);
    sums += weights;
  }
  peak_and_total[0] = peak;
  peak_and_total[1] = total(sums);
}

// `8 * Vectors` columns of the output, from column d on.
template <int Queries, int Vectors> MD_INLINE void mix(const Span& span, const Scores* weights, int length, size_t d) {
  const uint16_t* values = span.values + span.skips[0] * span.head_size + d;
  F32x8 sums[Queries][Vectors] = {};
  for (int p = span.skips[0]; p < length; p++, values += span.head_size) {
    MD_UNROLL for (int v = 0; v < Vectors; v++) {
      const F32x8 value = load_halves(values + 8 * v);
      MD_UNROLL for (int i = 0; i < Queries; i++) sums[i][v] = multiply_add(value, splat(weights[i][p]), sums[i][v]);
    }
  }
  MD_UNROLL for (int i = 0; i < Queries; i++) {
    MD_UNROLL for (int v = 0; v < Vectors; v++) store(span.out[i] + d + 8 * v, sums[i][v]);
  }
}

template <int Queries> void attend_some(const Span& span) {
  constexpr int kBlocks = Queries <= 2 ? 2 : 1, kVectors = Queries == 1 ? 8 : Queries == 2 ? 4 : 2;  // Eight chains.
  const int size = span.head_size, longest = span.lengths[Queries - 1];
  alignas(64) Scores scores[Queries];
  const int first = span.skips[0] / kKeyBlock * kKeyBlock;
  int from = first, d = 0;
  for (; from + (kBlocks - 1) * kKeyBlock < longest; from += kBlocks * kKeyBlock) {
    score<Queries, kBlocks>(span, from, scores);
  }
  if (from < longest) score<Queries, 1>(span, from, scores);
  for (int i = 0; i < Queries; i++)
    weigh(scores[i], first, span.skips[i], span.lengths[i], longest, span.out[i] + size);
  for (; d + 8 * kVectors <= size; d += 8 * kVectors) mix<Queries, kVectors>(span, scores, longest, d);
  for (; d + 8 <= size; d += 8) mix<Queries, 1>(span, scores, longest, d);
  for (; d < size; d++) {
    for (int i = 0; i < Queries; i++) {
      float sum = 0;
      for (int p = span.skips[0]; p < longest; p++) sum += scores[i][p] * half_to_float(span.values[p * size + d]);
      span.out[i][d] = sum;
    }
  }
}

void attend(const Span& span) {
  static constexpr void (*kByCount[kTileQueries])(const Span&) = {
      attend_some<1>, attend_some<2>, attend_some<3>, attend_some<4>};
  kByCount[span.queries - 1](span);
}

}  // namespace
}  // namespace md
