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
  F32xN sums[Queries][kParts * Blocks] = {};
  for (size_t d = 0; d < dim; d++) {
    if (d * Blocks % 2 == 0) {
      __builtin_prefetch(keys + Blocks * (block_size + d * kKeyBlock));
      __builtin_prefetch(values + Blocks * d * kKeyBlock, 0, 2);
    }
    MD_UNROLL for (int v = 0; v < kParts * Blocks; v++) {
      const F32xN key = load_f16(keys + v / kParts * block_size + d * kKeyBlock + v % kParts * kLanes);
      MD_UNROLL for (int i = 0; i < Queries; i++) sums[i][v] = multiply_add(key, splat(tile.q[i][d]), sums[i][v]);
    }
  }
  MD_UNROLL for (int i = 0; i < Queries; i++) {
    MD_UNROLL for (int v = 0; v < kParts * Blocks; v++) store(scores[i] + from + kLanes * v, sums[i][v]);
  }
}

// Replaces the scores in [begin, end) with exp(score - max), and the other scores in [first, last_end) with zeros.
MD_INLINE void softmax(float* scores, int first, int begin, int end, int max_end, float* max_and_sum) {
  const auto seen = [=](int p) { return lane_numbers() + uint32_t(p - begin) < uint32_t(end - begin); };
  F32xN maxima = splat(-__builtin_inff());
  for (int p = first; p < end; p += kLanes) maxima = seen(p) ? max(maxima, load<F32xN>(scores + p)) : maxima;
  const float max_score = reduce<F32x4, kLanes>(&maxima, kMax);
  F32x4 sums[2] = {};
  for (int block = first; block < max_end; block += kKeyBlock) {
    MD_UNROLL for (int p = block; p < block + kKeyBlock; p += kLanes)
      store(scores + p, seen(p) ? exp(load<F32xN>(scores + p) - max_score) : F32xN{});
    MD_UNROLL for (int i = 0; i < 4; i++) sums[i % 2] += load<F32x4>(scores + block + 4 * i);
  }
  max_and_sum[0] = max_score;
  max_and_sum[1] = reduce<F32x4, 8>(sums, kSum);
}

// Sums the weighted values into `kLanes * Vectors` columns of the output, starting at column d.
template <int Queries, int Vectors>
MD_INLINE void pv_accumulate(const KvTile& tile, const Scores* weights, int end, size_t d) {
  const uint16_t* values = tile.values + tile.begins[0] * tile.head_dim + d;
  F32xN sums[Queries][Vectors] = {};
  for (int p = tile.begins[0]; p < end; p++, values += tile.head_dim) {
    MD_UNROLL for (int v = 0; v < Vectors; v++) {
      const F32xN value = load_f16(values + kLanes * v);
      MD_UNROLL for (int i = 0; i < Queries; i++) sums[i][v] = multiply_add(value, splat(weights[i][p]), sums[i][v]);
    }
  }
  MD_UNROLL for (int i = 0; i < Queries; i++) {
    MD_UNROLL for (int v = 0; v < Vectors; v++) store(tile.out[i] + d + kLanes * v, sums[i][v]);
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
  for (; d + kLanes * kVectors <= dim; d += kLanes * kVectors) pv_accumulate<Queries, kVectors>(tile, scores, max_end, d);
  for (; d + kLanes <= dim; d += kLanes) pv_accumulate<Queries, 1>(tile, scores, max_end, d);
  for (; d < dim; d++) {
    for (int i = 0; i < Queries; i++) {
      float sum = 0;
      for (int p = tile.begins[0]; p < max_end; p++) sum = multiply_add(half_to_float(tile.values[p * dim + d]), scores[i][p], sum);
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
