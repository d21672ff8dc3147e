// Attention over one span of the cache. A score is one lane's chain over the head, and an output one lane's chain
// over the positions, so a query gets the same bits alone as with others.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

using Scores = float[kKvTilePositions];

// `Blocks` blocks of keys, from position `from` on. The values, which come next, are fetched meanwhile.
template <int Queries, int Blocks> MD_INLINE void qk_dot(const KvTile& tile, int from, Scores* scores) {
  const size_t size = tile.head_dim, block_size = size * kKeyBlock;
  const uint16_t *keys = tile.keys + from * size, *values = tile.values + from * size;
  F32x8 sums[Queries][2 * Blocks] = {};
  for (size_t d = 0; d < size; d++) {
    if (d * Blocks % 2 == 0) {
      __builtin_prefetch(keys + Blocks * (block_size + d * kKeyBlock));
      __builtin_prefetch(values + Blocks * d * kKeyBlock, 0, 2);
    }
    MD_UNROLL for (int v = 0; v < 2 * Blocks; v++) {
      const F32x8 key = load_halves(keys + v / 2 * block_size + d * kKeyBlock + v % 2 * 8);
      MD_UNROLL for (int i = 0; i < Queries; i++) sums[i][v] = multiply_add(key, splat(tile.q[i][d]), sums[i][v]);
    }
  }
  MD_UNROLL for (int i = 0; i < Queries; i++) {
    MD_UNROLL for (int v = 0; v < 2 * Blocks; v++) store(scores[i] + from + 8 * v, sums[i][v]);
  }
}

// Turns the scores from `skip` to `length` into exp(score - peak), and the others from `first` to `longest` into zeros.
MD_INLINE void softmax(float* scores, int first, int skip, int length, int longest, float* peak_and_total) {
  const auto seen = [=](int p) { return U32x8{0, 1, 2, 3, 4, 5, 6, 7} + uint32_t(p - skip) < uint32_t(length - skip); };
  F32x8 peaks = splat(-__builtin_inff()), sums{};
  for (int p = first; p < length; p += 8) peaks = seen(p) ? max(peaks, load<F32x8>(scores + p)) : peaks;
  const float peak = reduce_max(peaks);
  for (int p = first; p < longest; p += 8) {
    const F32x8 weights = seen(p) ? exp(load<F32x8>(scores + p) - peak) : F32x8{};
    store(scores + p, weights);
    sums += weights;
  }
  peak_and_total[0] = peak;
  peak_and_total[1] = reduce_sum(sums);
}

// `8 * Vectors` columns of the output, from column d on.
template <int Queries, int Vectors> MD_INLINE void pv_accumulate(const KvTile& tile, const Scores* weights, int length, size_t d) {
  const uint16_t* values = tile.values + tile.skips[0] * tile.head_dim + d;
  F32x8 sums[Queries][Vectors] = {};
  for (int p = tile.skips[0]; p < length; p++, values += tile.head_dim) {
    MD_UNROLL for (int v = 0; v < Vectors; v++) {
      const F32x8 value = load_halves(values + 8 * v);
      MD_UNROLL for (int i = 0; i < Queries; i++) sums[i][v] = multiply_add(value, splat(weights[i][p]), sums[i][v]);
    }
  }
  MD_UNROLL for (int i = 0; i < Queries; i++) {
    MD_UNROLL for (int v = 0; v < Vectors; v++) store(tile.out[i] + d + 8 * v, sums[i][v]);
  }
}

template <int Queries> void attend_queries(const KvTile& tile) {
  constexpr int kBlocks = Queries <= 2 ? 2 : 1, kVectors = Queries == 1 ? 8 : Queries == 2 ? 4 : 2;  // Eight chains.
  const int size = tile.head_dim, longest = tile.lengths[Queries - 1];
  alignas(64) Scores scores[Queries];
  const int first = tile.skips[0] / kKeyBlock * kKeyBlock;
  int from = first, d = 0;
  for (; from + (kBlocks - 1) * kKeyBlock < longest; from += kBlocks * kKeyBlock) {
    qk_dot<Queries, kBlocks>(tile, from, scores);
  }
  if (from < longest) qk_dot<Queries, 1>(tile, from, scores);
  for (int i = 0; i < Queries; i++)
    softmax(scores[i], first, tile.skips[i], tile.lengths[i], longest, tile.out[i] + size);
  for (; d + 8 * kVectors <= size; d += 8 * kVectors) pv_accumulate<Queries, kVectors>(tile, scores, longest, d);
  for (; d + 8 <= size; d += 8) pv_accumulate<Queries, 1>(tile, scores, longest, d);
  for (; d < size; d++) {
    for (int i = 0; i < Queries; i++) {
      float sum = 0;
      for (int p = tile.skips[0]; p < longest; p++) sum += scores[i][p] * half_to_float(tile.values[p * size + d]);
      tile.out[i][d] = sum;
    }
  }
}

void attend(const KvTile& tile) {
  static constexpr void (*kByCount[kTileQueries])(const KvTile&) = {
      attend_queries<1>, attend_queries<2>, attend_queries<3>, attend_queries<4>};
  kByCount[tile.queries - 1](tile);
}

}  // namespace
}  // namespace md
