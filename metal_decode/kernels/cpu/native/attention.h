// Attention over one tile of the KV cache. One SIMD lane accumulates each score over the head, and each output over
// the positions, which makes the result batch-invariant.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

using Scores = float[kKvTilePositions];

// Scores the queries against the keys from position `from` to `end`, `Blocks` blocks at a time. Memory stays busy
// throughout: this prefetches the tile's values, and `pv_accumulate` prefetches the next tile's keys.
template <int Queries, int Blocks> MD_INLINE void qk_dot(const KvTile& tile, int from, int end, Scores* scores) {
  const size_t dim = tile.head_dim, block_size = dim * kKeyBlock;
  for (; from + (Blocks - 1) * kKeyBlock < end; from += Blocks * kKeyBlock) {
    const uint16_t *keys = tile.keys + from * dim, *ahead = tile.values + from * dim;
    F32xN sums[Queries][kParts * Blocks] = {};
    const auto add_dimension = [&](size_t d) MD_LAMBDA {
      MD_UNROLL for (int v = 0; v < kParts * Blocks; v++) {
        const F32xN key = load_f16(keys + v / kParts * block_size + d * kKeyBlock + v % kParts * kLanes);
        MD_UNROLL for (int i = 0; i < Queries; i++) sums[i][v] = multiply_add(key, splat(tile.q[i][d]), sums[i][v]);
      }
    };
    size_t d = 0;
    for (; d + 2 <= dim; d += 2, ahead += 2 * Blocks * kKeyBlock) {
      prefetch<64 * Blocks>(ahead, 0);
      add_dimension(d), add_dimension(d + 1);
    }
    if (d < dim) add_dimension(d);
    MD_UNROLL for (int i = 0; i < Queries; i++) {
      MD_UNROLL for (int v = 0; v < kParts * Blocks; v++) store(scores[i] + from + kLanes * v, sums[i][v]);
    }
  }
  if constexpr (Blocks > 1) qk_dot<Queries, 1>(tile, from, end, scores);
}

// Replaces the scores in [begin, end) with exp(score - max), and the other scores in [first, max_end) with zeros.
void softmax(float* scores, int first, int begin, int end, int max_end, float* max_and_sum) {
  const auto seen = [=](int p) { return lane_numbers() + uint32_t(p - begin) < uint32_t(end - begin); };
  const auto is_whole = [=](int block) { return block >= begin && block + kKeyBlock <= end; };
  F32xN maxima[kParts];
  MD_UNROLL for (F32xN& part : maxima) part = splat(-__builtin_inff());
  for (int block = first; block < end; block += kKeyBlock) {
    MD_UNROLL for (int h = 0; h < kParts; h++) {
      const F32xN larger = max(maxima[h], load<F32xN>(scores + block + h * kLanes));
      maxima[h] = is_whole(block) ? larger : seen(block + h * kLanes) ? larger : maxima[h];
    }
  }
  const float max_score = reduce<F32x4, kKeyBlock>(maxima, kMax);
  F32x4 sums[2] = {};
  for (int block = first; block < max_end; block += kKeyBlock) {
    MD_UNROLL for (int p = block; p < block + kKeyBlock; p += kLanes) {
      const F32xN weights = exp(load<F32xN>(scores + p) - max_score);
      store(scores + p, is_whole(block) ? weights : seen(p) ? weights : F32xN{});
    }
    MD_UNROLL for (int i = 0; i < 4; i++) sums[i % 2] += load<F32x4>(scores + block + 4 * i);
  }
  max_and_sum[0] = max_score;
  max_and_sum[1] = reduce<F32x4, 8>(sums, kSum);
}

// Adds the weighted values of positions [from, end) to the output, from column d on, `Vectors` vectors at a time.
template <int Queries, int Vectors>
MD_INLINE void pv_accumulate(const KvTile& tile, const Scores* weights, int from, int end, size_t d) {
  const size_t dim = tile.head_dim;
  for (; d + kLanes * Vectors <= dim; d += kLanes * Vectors) {
    const uint16_t *values = tile.values + from * dim + d, *ahead = tile.next_keys + from * dim + d * (end - from);
    F32xN sums[Queries][Vectors];
    MD_UNROLL for (int i = 0; i < Queries; i++) {
      MD_UNROLL for (int v = 0; v < Vectors; v++)
        sums[i][v] = from == tile.begins[0] ? F32xN{} : load<F32xN>(tile.out[i] + d + kLanes * v);
    }
    _Pragma("GCC unroll 2") for (size_t p = from; p < size_t(end); p++, values += dim, ahead += kLanes * Vectors) {
      prefetch<2 * kLanes * Vectors>(ahead, 0);
      MD_UNROLL for (int v = 0; v < Vectors; v++) {
        const F32xN value = load_f16(values + kLanes * v);
        MD_UNROLL for (int i = 0; i < Queries; i++) sums[i][v] = multiply_add(value, splat(weights[i][p]), sums[i][v]);
      }
    }
    MD_UNROLL for (int i = 0; i < Queries; i++) {
      MD_UNROLL for (int v = 0; v < Vectors; v++) store(tile.out[i] + d + kLanes * v, sums[i][v]);
    }
  }
  if constexpr (Vectors > 1) pv_accumulate<Queries, Vectors / 2>(tile, weights, from, end, d);
}

template <int Queries> MD_NOINLINE void attend_queries(const KvTile& tile) {
  constexpr int kVectors = vectors_for(Queries, 8), kBlocks = vectors_for(Queries * kParts, 4);
  const int dim = tile.head_dim, first = tile.begins[0] / kKeyBlock * kKeyBlock, max_end = tile.ends[Queries - 1];
  alignas(64) Scores scores[Queries];
  qk_dot<Queries, kBlocks>(tile, first, max_end, scores);
  for (int i = 0; i < Queries; i++) softmax(scores[i], first, tile.begins[i], tile.ends[i], max_end, tile.out[i] + dim);
  const int run = max(8192 / dim, 16);  // The values of this many positions stay in the L1 cache for all the columns.
  for (int from = tile.begins[0]; from < max_end; from += run) {
    pv_accumulate<Queries, kVectors>(tile, scores, from, min(from + run, max_end), 0);
  }
  for (int d = dim / kLanes * kLanes; d < dim; d++) {
    for (int i = 0; i < Queries; i++) {
      float sum = 0;
      for (int p = tile.begins[0]; p < max_end; p++)
        sum = multiply_add(half_to_float(tile.values[p * dim + d]), scores[i][p], sum);
      tile.out[i][d] = sum;
    }
  }
}

void attend(const KvTile& tile) {
  with_count<kTileQueries>(tile.queries, [&]<int Queries> { attend_queries<Queries>(tile); });
}

}  // namespace
}  // namespace md
