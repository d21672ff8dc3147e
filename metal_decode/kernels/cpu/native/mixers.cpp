// The operations that let a token see earlier ones: attention, and the delta net.
#include <cmath>

#include "ops.h"

namespace md {
namespace {

constexpr int kItemQueries = 32;  // In a long pass, so many share each read of a span of the cache.

// Joins one query's results for `count` spans, which lie end to end, and its sink if it has one.
void join_spans(const float* parts, int count, size_t size, const float* sink, float* out) {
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
void Ops::place(float* qkv, const Attention& a, const Run& run) {
  const size_t size = a.head_size, pairs = a.pairs, sharing = a.heads / a.kv_heads, stride = a.qkv->rows;
  const size_t step = a.halves ? 1 : 2, partner = a.halves ? pairs : 1;
  float* rotations = shared_.get<float>(run.count * 2 * pairs);  // For each token: cosines, then sines.
  pool_.for_each(run.count, [&](int t, int) {
    float* cos = rotations + t * 2 * pairs;
    for (size_t i = 0; i < pairs; i++) sincosf((run.start + t) * a.frequencies[i], cos + pairs + i, cos + i);
    for (size_t i = 0; i < 2 * pairs; i++) cos[i] *= a.gain;
  });
  pool_.for_each(a.kv_heads, [&](int kv_head, int thread) {
    float* normed = own_[thread].get<float>(size);
    for (size_t t = 0; t < size_t(run.count); t++) {
      const auto biased = [&](size_t head) {
        float* values = qkv + t * stride + head * size;
        for (size_t i = 0; a.bias && i < size; i++) values[i] += a.bias[head * size + i];
        return values;
      };
      const auto turn = [&](float* head, Norm norm, float scale) {
        const float *cos = rotations + t * 2 * pairs, *sin = cos + pairs;
        if (norm.weight) isa.rms_norm(head, norm.weight, size, norm.epsilon, head);
        for (size_t i = 0; i < size; i++) head[i] *= scale;
        for (size_t i = 0; i < pairs; i++) {
          const float first = head[i * step], second = head[i * step + partner];
          head[i * step] = first * cos[i] - second * sin[i];
          head[i * step + partner] = first * sin[i] + second * cos[i];
        }
      };
      const size_t position = run.start + t;
      const float warmth = a.temperature ? 1 + a.temperature * std::log1p(float(position / a.temperature_period)) : 1;
      for (size_t i = 0; i < sharing; i++) turn(biased(kv_head * sharing + i), a.q_norm, a.scale * warmth);
      if (!a.has_keys) continue;
      const size_t slot = size_t(kv_head) * run.capacity + position % run.capacity, lane = slot % kKeyBlock;
      float* key = biased(a.heads + kv_head);
      const float* value = a.has_values ? biased(a.heads + a.kv_heads + kv_head) : key;
      if (a.v_norm.weight) isa.rms_norm(value, a.v_norm.weight, size, a.v_norm.epsilon, normed), value = normed;
      isa.to_halves(value, size, run.cache + (size_t(a.kv_heads) * run.capacity + slot) * size, 1);
      turn(key, a.k_norm, 1);
      isa.to_halves(key, size, run.cache + (slot - lane) * size + lane, kKeyBlock);
    }
  });
}

// A KV head's queries are listed token by token. With few of them, threads share out the spans of the cache; with
// many, the queries. The arithmetic is the same: spans are fixed by position, wherever a window starts.
void Ops::attend(const float* qkv, const Attention& a, const Run& run, float* out) {
  const size_t size = a.head_size, stride = a.qkv->rows, width = a.heads * size;
  const int sharing = a.heads / a.kv_heads, queries = sharing * run.count;
  const auto length = [&](int query) { return run.start + query / sharing + 1; };
  const auto skip = [&](int query) { return a.window ? std::max(length(query) - a.window, 0) : 0; };
  const int base = skip(0) / kSpanPositions, spans = divide_up(run.start + run.count, kSpanPositions) - base;
  const size_t per_query = spans * (size + 2);
  const auto at = [&](size_t head, size_t query, size_t row_size) {
    return query / sharing * row_size + (head * sharing + query % sharing) * size;
  };
  const auto score = [&](size_t head, int first, int last, int s, float* parts) {
    const int from = (base + s) * kSpanPositions;
    const uint16_t* keys = run.cache + (head * run.capacity + from % run.capacity) * size;
    Span span{0, int(size), keys, keys + size_t(a.kv_heads) * run.capacity * size};
    for (int query = first; query < last; query++) {
      if (length(query) <= from || skip(query) >= from + kSpanPositions) continue;
      span.q[span.queries] = qkv + at(head, query, stride);
      span.skips[span.queries] = std::max(skip(query) - from, 0);
      span.lengths[span.queries] = std::min(length(query) - from, kSpanPositions);
      span.out[span.queries++] = parts + (query - first) * per_query + s * (size + 2);
      if (span.queries == kTileQueries) isa.attend(span), span.queries = 0;
    }
    if (span.queries) isa.attend(span);
  };
  const auto finish = [&](size_t head, int first, int last, const float* parts) {
    for (int query = first; query < last; query++, parts += per_query) {
      const int own = skip(query) / kSpanPositions, count = divide_up(length(query), kSpanPositions) - own;
      const float* sink = a.sinks ? a.sinks + head * sharing + query % sharing : nullptr;
      float* to = out + at(head, query, width);
      join_spans(parts + (own - base) * (size + 2), count, size, sink, to);
      if (a.gated) isa.activate(Activation::kSigmoid, qkv + stride - width + at(head, query, stride), to, size, to);
    }
  };

  if (queries <= kItemQueries && spans > 1) {
    const size_t per_head = queries * per_query;
    float* parts = shared_.get<float>(a.kv_heads * per_head);
    pool_.for_each(a.kv_heads * spans, [&](int item, int) {
      score(item / spans, 0, queries, item % spans, parts + item / spans * per_head);
    });
    pool_.for_each(a.kv_heads, [&](int head, int) { finish(head, 0, queries, parts + head * per_head); });
    return;
  }
  const int tiles = divide_up(queries, kItemQueries);
  pool_.for_each(a.kv_heads * tiles, [&](int item, int thread) {
    const int first = item % tiles * kItemQueries, last = std::min(first + kItemQueries, queries);
    float* parts = own_[thread].get<float>(kItemQueries * per_query);
    for (int s = 0; s < spans; s++) score(item / tiles, first, last, s, parts);
    finish(item / tiles, first, last, parts);
  });
}

void Ops::attention(const float* x, int count, const Attention& a, std::span<const Run> runs, const End* end,
                    float* out) {
  const size_t width = a.heads * a.head_size, stride = a.qkv->rows;
  float *qkv = projected_.get<float>(count * stride), *found = end ? hidden_.get<float>(count * width) : out;
  project(x, count, a.norm, *a.qkv, qkv);
  {
    const Timed timed{*this};
    size_t t = 0;
    for (const Run& run : runs) {
      place(qkv + t * stride, a, run);
      attend(qkv + t * stride, a, run, found + t * width);
      t += run.count;
    }
  }
  if (end) join(found, count, *end, {}, x, out);
}

void Ops::recur(const float* rows, int count, const DeltaNet& net, Memory before, Memory after, float* out) {
  const Timed timed{*this};
  const size_t size = net.head_size, channels = net.channels(), stride = net.rows(), tokens = count,
               kept = net.taps - 1;
  float* mixed = shared_.get<float>(tokens * channels);  // A head at a time: (heads, tokens, size).
  pool_.for_each(channels / size, [&](int head, int) {
    const size_t at = head * size;
    const auto input = [&](size_t i) {
      return (i < kept ? before.tail + i * channels : rows + (i - kept) * stride) + at;
    };
    for (size_t t = 0; t < tokens; t++) {
      float* __restrict to = mixed + (head * tokens + t) * size;
      std::fill_n(to, size, 0.0f);
      for (size_t tap = 0; tap <= kept; tap++) {
        const float *from = input(t + tap), *weights = net.convolution + tap * channels + at;
        for (size_t i = 0; i < size; i++) to[i] += from[i] * weights[i];
      }
      isa.activate(Activation::kSilu, to, nullptr, size, to);
      if (head < 2 * net.key_heads) isa.rms_norm(to, net.unit.weight, size, net.unit.epsilon, to);
    }
    for (size_t i = 0; i < kept; i++) std::copy_n(input(tokens + i), size, after.tail + i * channels + at);
  });
  pool_.for_each(net.value_heads, [&](size_t head, int thread) {
    float *found = own_[thread].get<float>(tokens * (size + 2)), *rates = found + tokens * size;
    for (size_t t = 0; t < tokens; t++) {
      const float* beta = rows + t * stride + channels + net.width() + head;
      const float alpha = beta[net.value_heads] + net.rate_bias[head];
      rates[2 * t] = std::exp(net.rates[head] * (alpha > 20 ? alpha : std::log1p(std::exp(alpha))));
      rates[2 * t + 1] = 1 / (1 + std::exp(-*beta));
    }
    const auto own = [&](size_t index) { return mixed + index * tokens * size; };
    const size_t key_head = head % net.key_heads, matrix = head * size * size;
    isa.recur({count, net.head_size, own(key_head), own(net.key_heads + key_head), own(2 * net.key_heads + head), rates,
               before.matrices + matrix, after.matrices + matrix, found});
    for (size_t t = 0; t < tokens; t++, found += size) {
      // The queries were not divided by sqrt(size). To a norm, that is a larger epsilon.
      isa.rms_norm(found, net.out_norm.weight, size, net.out_norm.epsilon * size, found);
      const float* gate = rows + t * stride + channels + head * size;
      isa.activate(Activation::kSilu, gate, found, size, out + t * net.width() + head * size);
    }
  });
}

}  // namespace md
