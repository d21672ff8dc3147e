// Attention over one tile of the KV cache. One SIMD lane accumulates each score over the head, and each output over
// the positions, which makes the result batch-invariant.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

using Scores = float[kKvTilePositions];

// Reads a KV cache of one type. isa.h has the layout.
template <CacheType Type> struct Cache {
  static constexpr bool kHasScales = Type == CacheType::kQ8_0;
  static constexpr size_t kValueBytes = kHasScales ? 1 : 2, kColumnBytes = kv_block_bytes(Type, 1);

  MD_INLINE F32xN vector(const uint8_t* from, size_t index) {
    return kHasScales ? to_float(widen_i8(from + index)) : load_f16(from + 2 * index);
  }
  MD_INLINE const uint8_t* value_row(const KvTile& tile, size_t p) {
    return tile.values + (kHasScales ? p + p / kKeyBlock : 2 * p) * tile.head_dim;
  }
  // The scales of the group that has column d, for a vector of positions from p on.
  MD_INLINE F32xN scales(const uint8_t* blocks, size_t dim, size_t p, size_t d) {
    const uint8_t* block = blocks + p / kKeyBlock * kColumnBytes * dim;
    return load_f16(block + kKeyBlock * dim + 2 * (d / kGroup * kKeyBlock + p % kKeyBlock)) * (1 / 127.0f);
  }
};

// Scores the queries against the keys from position `from` to `end`, `Blocks` blocks at a time. Memory stays busy
// throughout: this prefetches the tile's values, and `pv_accumulate` prefetches the next tile's keys.
template <class C, int Queries, int Blocks>
MD_INLINE void qk_dot(const KvTile& tile, size_t from, size_t end, Scores* scores) {
  const size_t dim = tile.head_dim, block_bytes = dim * C::kColumnBytes, columns = C::kHasScales ? kGroup : dim;
  for (; from + (Blocks - 1) * kKeyBlock < end; from += Blocks * kKeyBlock) {
    const size_t offset = from / kKeyBlock * block_bytes;
    const uint8_t *keys = tile.keys + offset, *ahead = tile.values + offset;
    for (size_t first = 0; first < dim; first += columns) {  // These columns share a scale.
      F32xN sums[Queries][kParts * Blocks] = {};
      const auto add_column = [&](size_t d) MD_LAMBDA {
        MD_UNROLL for (int v = 0; v < kParts * Blocks; v++) {
          const F32xN key = C::vector(keys + v / kParts * block_bytes, d * kKeyBlock + v % kParts * kLanes);
          MD_UNROLL for (int i = 0; i < Queries; i++) sums[i][v] = multiply_add(key, splat(tile.q[i][d]), sums[i][v]);
        }
      };
      size_t d = first;
      MD_KEEP_LOOP for (; d + 2 <= first + columns; d += 2, ahead += 2 * Blocks * C::kColumnBytes) {
        prefetch<2 * Blocks * C::kColumnBytes>(ahead, 0);
        add_column(d), add_column(d + 1);
      }
      if (d < first + columns) add_column(d);
      MD_UNROLL for (int v = 0; v < kParts * Blocks; v++) {
        MD_UNROLL for (int i = 0; i < Queries; i++) {
          float* out = scores[i] + from + kLanes * v;
          if constexpr (C::kHasScales) {
            const F32xN scales = C::scales(keys, dim, kLanes * v, first);
            sums[i][v] = multiply_add(sums[i][v], scales, first ? load<F32xN>(out) : F32xN{});
          }
          store(out, sums[i][v]);
        }
      }
    }
  }
  if constexpr (Blocks > 1) qk_dot<C, Queries, 1>(tile, from, end, scores);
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

// Adds the weighted values of positions [from, end) to columns [d, last) of the output, `Vectors` vectors at a time.
template <class C, int Queries, int Vectors>
MD_INLINE void pv_accumulate(const KvTile& tile, const Scores* weights, size_t from, size_t end, size_t d,
                             size_t last) {
  constexpr size_t kAheadBytes = kLanes * Vectors * C::kColumnBytes / kKeyBlock;
  for (; d + kLanes * Vectors <= last; d += kLanes * Vectors) {
    const uint8_t* ahead = tile.next_keys + (from * tile.head_dim + d * (end - from)) * C::kColumnBytes / kKeyBlock;
    F32xN sums[Queries][Vectors];
    MD_UNROLL for (int i = 0; i < Queries; i++) {
      MD_UNROLL for (int v = 0; v < Vectors; v++)
        sums[i][v] = int(from) == tile.begins[0] ? F32xN{} : load<F32xN>(tile.out[i] + d + kLanes * v);
    }
    for (size_t p = from; p < end;) {
      const size_t stop = C::kHasScales ? min((p / kKeyBlock + 1) * kKeyBlock, end) : end, dim = tile.head_dim;
      const uint8_t* values = C::value_row(tile, p) + d * C::kValueBytes;
      _Pragma("GCC unroll 2") for (; p < stop; p++, values += dim * C::kValueBytes, ahead += kAheadBytes) {
        prefetch<kLanes * Vectors * C::kValueBytes>(ahead, 0);
        MD_UNROLL for (int v = 0; v < Vectors; v++) {
          const F32xN value = C::vector(values, kLanes * v);
          MD_UNROLL for (int i = 0; i < Queries; i++)
            sums[i][v] = multiply_add(value, splat(weights[i][p]), sums[i][v]);
        }
      }
    }
    MD_UNROLL for (int i = 0; i < Queries; i++) {
      MD_UNROLL for (int v = 0; v < Vectors; v++) store(tile.out[i] + d + kLanes * v, sums[i][v]);
    }
  }
  if constexpr (Vectors > 1 && !C::kHasScales)
    pv_accumulate<C, Queries, Vectors / 2>(tile, weights, from, end, d, last);
}

// The same for all the columns of a q8_0 cache. A group's scales go into the weights, so the values stay integers.
template <class C, int Queries>
MD_INLINE void pv_accumulate_groups(const KvTile& tile, const Scores* weights, size_t from, size_t end) {
  alignas(64) Scores scaled[Queries];
  for (size_t d = 0; d < size_t(tile.head_dim); d += kGroup) {
    for (size_t p = from / kLanes * kLanes; p < end; p += kLanes) {
      const F32xN scales = C::scales(tile.values, tile.head_dim, p, d);
      MD_UNROLL for (int i = 0; i < Queries; i++) store(scaled[i] + p, load<F32xN>(weights[i] + p) * scales);
    }
    pv_accumulate<C, Queries, vectors_for(Queries, kGroup / kLanes)>(tile, scaled, from, end, d, d + kGroup);
  }
}

template <class C, int Queries> MD_NOINLINE void attend_queries(const KvTile& tile) {
  constexpr int kVectors = vectors_for(Queries, 8), kBlocks = vectors_for(Queries * kParts, 4);
  const int dim = tile.head_dim, first = tile.begins[0] / kKeyBlock * kKeyBlock, max_end = tile.ends[Queries - 1];
  alignas(64) Scores scores[Queries];
  qk_dot<C, Queries, kBlocks>(tile, first, max_end, scores);
  for (int i = 0; i < Queries; i++) softmax(scores[i], first, tile.begins[i], tile.ends[i], max_end, tile.out[i] + dim);
  // The values of this many positions stay in the L1 cache for all the columns.
  const int run = max(int(16384 / C::kValueBytes) / dim, 16);
  for (int from = tile.begins[0]; from < max_end; from += run) {
    if constexpr (C::kHasScales) pv_accumulate_groups<C, Queries>(tile, scores, from, min(from + run, max_end));
    else pv_accumulate<C, Queries, kVectors>(tile, scores, from, min(from + run, max_end), 0, dim);
  }
  for (int d = dim / kLanes * kLanes; d < dim; d++) {  // Only an f16 cache can have such a head size.
    for (int i = 0; i < Queries; i++) {
      float sum = 0;
      for (int p = tile.begins[0]; p < max_end; p++)
        sum = multiply_add(half_to_float(load<uint16_t>(C::value_row(tile, p) + 2 * d)), scores[i][p], sum);
      tile.out[i][d] = sum;
    }
  }
}

void attend(const KvTile& tile) {
  with_count<kTileQueries>(tile.queries, [&]<int Queries> {
    if (tile.type == CacheType::kF16) attend_queries<Cache<CacheType::kF16>, Queries>(tile);
    else attend_queries<Cache<CacheType::kQ8_0>, Queries>(tile);
  });
}

}  // namespace
}  // namespace md
