// Attention: RoPE, the write to the KV cache, and flash attention over tiles of that cache.
#include <cmath>

#include "ops.h"

namespace md {
namespace {

constexpr int kItemQueries = 32;  // In a long pass, so many share each read of a span of the cache.

// Joins one query's results for `count` spans, which lie end to end, and its sink if it has one.
void merge_partials(const float* parts, int count, size_t size, const float* sink, float* out) {
  const size_t part = size + 2;
  float peak = sink ? *sink : parts[size];
  for (int s = 0; s < count; s++) peak = std::max(peak, parts[s * part + size]);
  float total = sink ? std::exp(*sink - peak) : 0;
  std::fill_n(out, size, 0.0f);
  for (int s = 0; s < count; s++, parts += part) {
    const float weight = std::exp(parts[size] - peak);
    total += weight * parts[size + 1];
    for (size_t d = 0; d < size; d++) out[d] += weight * parts[d];
  }
  for (size_t d = 0; d < size; d++) out[d] /= total;
}

}  // namespace

// Finishes Q, K and V in place (bias, head norms, RoPE), and writes K and V to the cache. An item is a KV head.
void Ops::rope_and_store_kv(float* qkv, const Attention& a, const SeqSlice& seq) {
  const size_t size = a.head_dim, pairs = a.pairs, sharing = a.heads / a.kv_heads, stride = a.qkv->rows;
  const size_t step = a.neox ? 1 : 2, partner = a.neox ? pairs : 1;
  float* rotations = shared_.get<float>(seq.count * 2 * pairs);  // For each token: cosines, then sines.
  pool_.for_each(seq.count, [&](int t, int) {
    float* cos = rotations + t * 2 * pairs;
    for (size_t i = 0; i < pairs; i++) sincosf((seq.start + t) * a.frequencies[i], cos + pairs + i, cos + i);
    for (size_t i = 0; i < 2 * pairs; i++) cos[i] *= a.attn_factor;
  });
  pool_.for_each(a.kv_heads, [&](int kv_head, int thread) {
    float* normed = per_thread_[thread].get<float>(size);
    for (size_t t = 0; t < size_t(seq.count); t++) {
      const auto biased = [&](size_t head) {
        float* values = qkv + t * stride + head * size;
        for (size_t i = 0; a.bias && i < size; i++) values[i] += a.bias[head * size + i];
        return values;
      };
      const auto norm_and_rope = [&](float* head, Norm norm, float scale) {
        const float *cos = rotations + t * 2 * pairs, *sin = cos + pairs;
        if (norm.weight) isa.rms_norm(head, norm.weight, size, norm.epsilon, head);
        for (size_t i = 0; i < size; i++) head[i] *= scale;
        for (size_t i = 0; i < pairs; i++) {
          const float first = head[i * step], second = head[i * step + partner];
          head[i * step] = first * cos[i] - second * sin[i];
          head[i * step + partner] = first * sin[i] + second * cos[i];
        }
      };
      const size_t position = seq.start + t;
      const float query_scale = a.query_scale_growth ? 1 + a.query_scale_growth * std::log1p(float(position / a.query_scale_period)) : 1;
      for (size_t i = 0; i < sharing; i++) norm_and_rope(biased(kv_head * sharing + i), a.q_norm, a.scale * query_scale);
      if (!a.has_k) continue;
      const size_t slot = size_t(kv_head) * seq.capacity + position % seq.capacity, lane = slot % kKeyBlock;
      float* key = biased(a.heads + kv_head);
      const float* value = a.has_v ? biased(a.heads + a.kv_heads + kv_head) : key;
      if (a.v_norm.weight) isa.rms_norm(value, a.v_norm.weight, size, a.v_norm.epsilon, normed), value = normed;
      isa.to_halves(value, size, seq.cache + (size_t(a.kv_heads) * seq.capacity + slot) * size, 1);
      norm_and_rope(key, a.k_norm, 1);
      isa.to_halves(key, size, seq.cache + (slot - lane) * size + lane, kKeyBlock);
    }
  });
}

// A KV head's queries are listed token by token. With few of them, threads share out the spans of the cache; with
// many, the queries. The arithmetic is the same: spans are fixed by position, wherever a window starts.
void Ops::attend(const float* qkv, const Attention& a, const SeqSlice& seq, float* out) {
  const size_t size = a.head_dim, stride = a.qkv->rows, out_dim = a.heads * size;
  const int sharing = a.heads / a.kv_heads, queries = sharing * seq.count;
  const auto length = [&](int query) { return seq.start + query / sharing + 1; };
  const auto skip = [&](int query) { return a.window ? std::max(length(query) - a.window, 0) : 0; };
  const int base = skip(0) / kKvTilePositions, kv_tiles = divide_up(seq.start + seq.count, kKvTilePositions) - base;
  const size_t per_query = kv_tiles * (size + 2);
  const auto at = [&](size_t head, size_t query, size_t row_size) {
    return query / sharing * row_size + (head * sharing + query % sharing) * size;
  };
  const auto attend_tile = [&](size_t head, int first, int last, int s, float* parts) {
    const int from = (base + s) * kKvTilePositions;
    const uint16_t* keys = seq.cache + (head * seq.capacity + from % seq.capacity) * size;
    KvTile tile{0, int(size), keys, keys + size_t(a.kv_heads) * seq.capacity * size};
    for (int query = first; query < last; query++) {
      if (length(query) <= from || skip(query) >= from + kKvTilePositions) continue;
      tile.q[tile.queries] = qkv + at(head, query, stride);
      tile.skips[tile.queries] = std::max(skip(query) - from, 0);
      tile.lengths[tile.queries] = std::min(length(query) - from, kKvTilePositions);
      tile.out[tile.queries++] = parts + (query - first) * per_query + s * (size + 2);
      if (tile.queries == kTileQueries) isa.attend(tile), tile.queries = 0;
    }
    if (tile.queries) isa.attend(tile);
  };
  const auto finish = [&](size_t head, int first, int last, const float* parts) {
    for (int query = first; query < last; query++, parts += per_query) {
      const int own = skip(query) / kKvTilePositions, count = divide_up(length(query), kKvTilePositions) - own;
      const float* sink = a.sinks ? a.sinks + head * sharing + query % sharing : nullptr;
      float* to = out + at(head, query, out_dim);
      merge_partials(parts + (own - base) * (size + 2), count, size, sink, to);
      if (a.gated) isa.activate(Activation::kSigmoid, qkv + stride - out_dim + at(head, query, stride), to, size, to);
    }
  };

  if (queries <= kItemQueries && kv_tiles > 1) {
    const size_t per_head = queries * per_query;
    float* parts = shared_.get<float>(a.kv_heads * per_head);
    pool_.for_each(a.kv_heads * kv_tiles, [&](int item, int) {
      attend_tile(item / kv_tiles, 0, queries, item % kv_tiles, parts + item / kv_tiles * per_head);
    });
    pool_.for_each(a.kv_heads, [&](int head, int) { finish(head, 0, queries, parts + head * per_head); });
    return;
  }
  const int query_tiles = divide_up(queries, kItemQueries);
  pool_.for_each(a.kv_heads * query_tiles, [&](int item, int thread) {
    const int first = item % query_tiles * kItemQueries, last = std::min(first + kItemQueries, queries);
    float* parts = per_thread_[thread].get<float>(kItemQueries * per_query);
    for (int s = 0; s < kv_tiles; s++) attend_tile(item / query_tiles, first, last, s, parts);
    finish(item / query_tiles, first, last, parts);
  });
}

void Ops::attention(const float* x, int count, const Attention& a, std::span<const SeqSlice> seqs, const OutProj* o_proj,
                    float* out) {
  const size_t out_dim = a.heads * a.head_dim, stride = a.qkv->rows;
  float *qkv = projected_.get<float>(count * stride), *output = o_proj ? hidden_.get<float>(count * out_dim) : out;
  norm_linear(x, count, a.norm, *a.qkv, qkv);
  {
    const Timed timed{*this};
    size_t t = 0;
    for (const SeqSlice& seq : seqs) {
      rope_and_store_kv(qkv + t * stride, a, seq);
      attend(qkv + t * stride, a, seq, output + t * out_dim);
      t += seq.count;
    }
  }
  if (o_proj) out_proj_add(output, count, *o_proj, {}, x, out);
}

}  // namespace md
