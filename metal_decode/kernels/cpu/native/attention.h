// Attention over one tile of the KV cache. One SIMD lane accumulates each score over the head, and each output over
// the positions, which makes the result batch-invariant.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

using Scores = float[kKvTilePositions];

// Scores the queries against `Blocks` blocks of keys, starting at position `from`, and prefetches the matching values.
template <int Queries, int Blocks> MD_INLINE void qk_dot(const KvTile& tile, int from, Scores* scores) {
  const size_t dim = tile.head_dim, block_size = dim * kKeyBlock;
  const uint16_t *keys = tile.keys + from * dim, *values = tile.values + from * dim;
  F32x8 sums[Queries][2 * Blocks] = {};
  for (size_t d = 0; d < dim; d++) {
    if (d * Blocks % 2 == 0) {
      __builtin_prefetch(keys + Blocks * (block_size + d * kKeyBlock));
      __builtin_prefetch(values + Blocks * d * kKeyBlock, 0, 2);
    }
    MD_UNROLL for (int v = 0; v < 2 * Blocks; v++) {
      const F32x8 key = load_f16(keys + v / 2 * block_size + d * kKeyBlock + v % 2 * 8);
      MD_UNROLL for (int i = 0; i < Queries; i++) sums[i][v] = multiply_add(key, splat(tile.q[i][d]), sums[i][v]);
    }
  }
  MD_UNROLL for (int i = 0; i < Queries; i++) {
    MD_UNROLL for (int v = 0; v < 2 * Blocks; v++) store(scores[i] + from + 8 * v, sums[i][v]);
  }
}

// Replaces the scores in [begin, end) with exp(score - max), and the other scores in [first, last_end) with zeros.
MD_INLINE void softmax(float* scores, int first, int begin, int end, int max_end, float* max_and_sum) {
  const auto seen = [=](int p) { return U32x8{0, 1, 2, 3, 4, 5, 6, 7} + uint32_t(p - begin) < uint32_t(end - begin); };
  F32x8 maxima = splat(-__builtin_inff()), sums{};
  for (int p = first; p < end; p += 8) maxima = seen(p) ? max(maxima, load<F32x8>(scores + p)) : maxima;
  const float max_score = reduce_max(maxima);
  for (int p = first; p < max_end; p += 8) {
    const F32x8 weights = seen(p) ? exp(load<F32x8>(scores + p) - max_score) : F32x8{};
    store(scores + p, weights);
    sums += weights;
  }
  max_and_sum[0] = max_score;
  max_and_sum[1] = reduce_sum(sums);
}

// Sums the weighted values into `8 * Vectors` columns of the output, starting at column d.
template <int Queries, int Vectors>
MD_INLINE void pv_accumulate(const KvTile& tile, const Scores* weights, int end, size_t d) {
  const uint16_t* values = tile.values + tile.begins[0] * tile.head_dim + d;
  F32x8 sums[Queries][Vectors] = {};
  for (int p = tile.begins[0]; p < end; p++, values += tile.head_dim) {
    MD_UNROLL for (int v = 0; v < Vectors; v++) {
      const F32x8 value = load_f16(values + 8 * v);
      MD_UNROLL for (int i = 0; i < Queries; i++) sums[i][v] = multiply_add(value, splat(weights[i][p]), sums[i][v]);
    }
  }
  MD_UNROLL for (int i = 0; i < Queries; i++) {
    MD_UNROLL for (int v = 0; v < Vectors; v++) store(tile.out[i] + d + 8 * v, sums[i][v]);
  }
}

template <int Queries> void attend_queries(const KvTile& tile) {
  constexpr int kBlocks = Queries <= 2 ? 2 : 1, kVectors = Queries == 1 ? 8 : Queries == 2 ? 4 : 2;  // 8 accumulators.
  const int dim = tile.head_dim, max_end = tile.ends[Queries - 1];
  alignas(64) Scores scores[Queries];
  const int first = tile.begins[0] / kKeyBlock * kKeyBlock;
  int from = first, d = 0;
  for (; from + (kBlocks - 1) * kKeyBlock < max_end; from += kBlocks * kKeyBlock) {
    qk_dot<Queries, kBlocks>(tile, from, scores);
  }
  if (from < max_end) qk_dot<Queries, 1>(tile, from, scores);
  for (int i = 0; i < Queries; i++) softmax(scores[i], first, tile.begins[i], tile.ends[i], max_end, tile.out[i] + dim);
  for (; d + 8 * kVectors <= dim; d += 8 * kVectors) pv_accumulate<Queries, kVectors>(tile, scores, max_end, d);
  for (; d + 8 <= dim; d += 8) pv_accumulate<Queries, 1>(tile, scores, max_end, d);
  for (; d < dim; d++) {
    for (int i = 0; i < Queries; i++) {
      float sum = 0;
      for (int p = tile.begins[0]; p < max_end; p++) sum += scores[i][p] * half_to_float(tile.values[p * dim + d]);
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
