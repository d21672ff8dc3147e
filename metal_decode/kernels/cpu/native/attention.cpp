// Attention: RoPE, the write to the KV cache, and flash attention over tiles of that cache.
#include <cmath>

#include "ops.h"

namespace md {
namespace {

constexpr int kItemQueries = 32;  // During prefill, this many queries share each read of a KV tile.

// Rotates each pair (firsts[i * Step], seconds[i * Step]).
template <int Step>
void rotate(float* firsts, float* seconds, const float* __restrict cos, const float* __restrict sin, size_t pairs) {
  for (size_t i = 0; i < pairs; i++) {
    const float first = firsts[i * Step], second = seconds[i * Step];
    firsts[i * Step] = first * cos[i] - second * sin[i];
    seconds[i * Step] = first * sin[i] + second * cos[i];
  }
}

// Merges one query's partial results from `count` consecutive KV tiles, and its attention sink if it has one.
void merge_partials(const float* partials, int count, size_t dim, const float* sink, float* out) {
  const size_t stride = dim + 2;
  float max_score = sink ? *sink : partials[dim];
  for (int s = 0; s < count; s++) max_score = std::max(max_score, partials[s * stride + dim]);
  float total = sink ? std::exp(*sink - max_score) : 0;
  std::fill_n(out, dim, 0.0f);
  for (int s = 0; s < count; s++, partials += stride) {
    const float weight = std::exp(partials[dim] - max_score);
    total += weight * partials[dim + 1];
    for (size_t d = 0; d < dim; d++) out[d] += weight * partials[d];
  }
  for (size_t d = 0; d < dim; d++) out[d] /= total;
}

}  // namespace

// Applies bias, QK-norm and RoPE in place, and writes K and V to the KV cache. A work item is one KV head's part
// of one block of keys.
void Ops::rope_and_store_kv(float* qkv, const Attention& a, const SeqSlice& seq) {
  const size_t dim = a.head_dim, pairs = a.pairs, n_rep = a.heads / a.kv_heads, stride = a.qkv->rows;
  float* rotations = shared_.get<float>(seq.count * 2 * pairs);  // For each token: cosines, then sines.
  pool_.for_each(seq.count, [&](int t, int) {
    float* cos = rotations + t * 2 * pairs;
    const int position = seq.start + t + a.position_offset;
    for (size_t i = 0; i < pairs; i++) sincosf(position * a.frequencies[i], cos + pairs + i, cos + i);
    for (size_t i = 0; i < 2 * pairs; i++) cos[i] *= a.attn_factor;
  });
  const int skipped = seq.start % kKeyBlock;
  pool_.for_each(divide_up(skipped + seq.count, kKeyBlock) * a.kv_heads, [&](int item, int thread) {
    const int kv_head = item % a.kv_heads, first = item / a.kv_heads * kKeyBlock - skipped;
    float* value = per_thread_[thread].get<float>(dim);
    for (size_t t = std::max(first, 0); t < size_t(std::min(first + kKeyBlock, seq.count)); t++) {
      const auto biased = [&](size_t head) {
        float* values = qkv + t * stride + head * dim;
        for (size_t i = 0; i < dim; i += 16) __builtin_prefetch(values + dim + i, 1);  // The next head's.
        for (size_t i = 0; a.bias && i < dim; i++) values[i] += a.bias[head * dim + i];
        return values;
      };
      const auto norm_and_rope = [&](float* head, Norm norm, float scale) {
        const float *cos = rotations + t * 2 * pairs, *sin = cos + pairs;
        if (norm.weight) isa.rms_norm(head, norm.weight, dim, norm.epsilon, head);
        for (size_t i = 0; i < dim; i++) head[i] *= scale;
        if (a.neox) rotate<1>(head, head + pairs, cos, sin, pairs);
        else rotate<2>(head, head + 1, cos, sin, pairs);
        if (seq.is_rotated()) isa.hadamard(head, dim);
      };
      const size_t position = seq.start + t;
      const float gain = a.q_scale_growth ? 1 + a.q_scale_growth * same_log1p(position / a.q_scale_period) : 1;
      for (size_t i = 0; i < n_rep; i++) norm_and_rope(biased(kv_head * n_rep + i), a.q_norm, a.scale * gain);
      if (!a.has_k) continue;
      float* key = biased(a.heads + kv_head);
      const float* projected = a.has_v ? biased(a.heads + a.kv_heads + kv_head) : key;
      if (a.v_norm.weight) isa.rms_norm(projected, a.v_norm.weight, dim, a.v_norm.epsilon, value);
      else std::copy_n(projected, dim, value);
      if (seq.is_rotated()) isa.hadamard(value, dim);
      isa.store_kv(value, dim, seq.type, false, seq.block(a.kv_heads + kv_head, position, dim), position % kKeyBlock);
      norm_and_rope(key, a.k_norm, 1);
      isa.store_kv(key, dim, seq.type, true, seq.block(kv_head, position, dim), position % kKeyBlock);
    }
  });
}

// Each KV head has `n_rep` queries per token (GQA). With few queries, threads split the KV tiles; with many, they
// split the queries. Both give the same bits, because tile boundaries depend only on the position, not on the window.
void Ops::attend(const float* qkv, const Attention& a, const SeqSlice& seq, float* out) {
  const size_t dim = a.head_dim, stride = a.qkv->rows, out_dim = a.heads * dim;
  const int n_rep = a.heads / a.kv_heads, queries = n_rep * seq.count;
  const auto end = [&](int query) { return seq.start + query / n_rep + 1; };
  const auto begin = [&](int query) { return a.window ? std::max(end(query) - a.window, 0) : 0; };
  const int base = begin(0) / kKvTilePositions, kv_tiles = divide_up(seq.start + seq.count, kKvTilePositions) - base;
  const size_t per_query = kv_tiles * (dim + 2);
  const auto at = [&](size_t head, size_t query, size_t row_size) {
    return query / n_rep * row_size + (head * n_rep + query % n_rep) * dim;
  };
  const auto attend_tile = [&](size_t head, int first, int last, int s, float* partials) {
    const int from = (base + s) * kKvTilePositions;
    const uint8_t* next = s + 1 < kv_tiles ? seq.block(head, from + kKvTilePositions, dim)
                                           : seq.block(head + 1, base * kKvTilePositions, dim);
    KvTile tile{0, int(dim), seq.type, seq.block(head, from, dim), seq.block(a.kv_heads + head, from, dim), next};
    for (int query = first; query < last; query++) {
      if (end(query) <= from || begin(query) >= from + kKvTilePositions) continue;
      tile.q[tile.queries] = qkv + at(head, query, stride);
      tile.begins[tile.queries] = std::max(begin(query) - from, 0);
      tile.ends[tile.queries] = std::min(end(query) - from, kKvTilePositions);
      tile.out[tile.queries++] = partials + (query - first) * per_query + s * (dim + 2);
      if (tile.queries == kTileQueries) isa.attend(tile), tile.queries = 0;
    }
    if (tile.queries) isa.attend(tile);
  };
  const auto merge = [&](size_t head, int first, int last, const float* partials) {
    for (int query = first; query < last; query++, partials += per_query) {
      const int start = begin(query) / kKvTilePositions, count = divide_up(end(query), kKvTilePositions) - start;
      const float* sink = a.sinks ? a.sinks + head * n_rep + query % n_rep : nullptr;
      float* to = out + at(head, query, out_dim);
      merge_partials(partials + (start - base) * (dim + 2), count, dim, sink, to);
      if (seq.is_rotated()) isa.hadamard(to, dim);
      if (a.gated) isa.activate(Activation::kSigmoid, qkv + stride - out_dim + at(head, query, stride), to, dim, to);
    }
  };

  if (queries <= kItemQueries && kv_tiles > 1) {
    const size_t per_head = queries * per_query;
    float* partials = shared_.get<float>(a.kv_heads * per_head);
    pool_.for_each(a.kv_heads * kv_tiles, [&](int item, int) {
      attend_tile(item / kv_tiles, 0, queries, item % kv_tiles, partials + item / kv_tiles * per_head);
    });
    pool_.for_each(a.kv_heads, [&](int head, int) { merge(head, 0, queries, partials + head * per_head); });
    return;
  }
  const int query_tiles = divide_up(queries, kItemQueries);
  pool_.for_each(a.kv_heads * query_tiles, [&](int item, int thread) {
    const int first = item % query_tiles * kItemQueries, last = std::min(first + kItemQueries, queries);
    float* partials = per_thread_[thread].get<float>(kItemQueries * per_query);
    for (int s = 0; s < kv_tiles; s++) attend_tile(item / query_tiles, first, last, s, partials);
    merge(item / query_tiles, first, last, partials);
  });
}

void Ops::attention(const float* x, int count, const Attention& a, std::span<const SeqSlice> seqs,
                    const OutProj* o_proj, float* out) {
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
