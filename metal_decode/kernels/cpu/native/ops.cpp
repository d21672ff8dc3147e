#include "ops.h"

#include <cmath>
#include <cstring>

namespace md {
namespace {

constexpr int kItemQueries = 32;  // In a long pass, so many share each read of a span of the cache.

int divide_up(size_t a, size_t b) { return int((a + b - 1) / b); }

// Long runs of weights stream best, and the last item to finish keeps every other thread waiting.
int strips_per_item(const Projection& p, int tokens, int threads) {
  const size_t row_bytes = p.matrices[0].row_bytes, share = p.rows * row_bytes / (32 * size_t(threads) * tokens);
  return divide_up(std::clamp<size_t>(share, 32 << 10, 256 << 10), kStripRows * row_bytes);
}

// Joins one query's results for `count` spans, which lie end to end.
void join_spans(const float* parts, int count, size_t size, float* out) {
  const size_t part = size + 2;
  float peak = parts[size], total = 0;
  for (int s = 1; s < count; s++) peak = std::max(peak, parts[s * part + size]);
  std::fill_n(out, size, 0.0f);
  for (int s = 0; s < count; s++, parts += part) {
    const float weight = std::exp(parts[size] - peak);
    total += weight * parts[size + 1];
    for (size_t d = 0; d < size; d++) out[d] += weight * parts[d];
  }
  for (size_t d = 0; d < size; d++) out[d] /= total;
}

}  // namespace

void Ops::embed(const Projection& table, const uint32_t* tokens, int count, float* out) {
  const Timed timed{*this};
  const Matrix& m = table.matrices[0];
  pool_.for_each(count, [&](int t, int) {
    float* row = out + size_t(t) * table.width;
    // Tokens are lazy values, so this is the first place where one can be checked.
    if (tokens[t] >= uint32_t(m.rows)) std::fill_n(row, table.width, NAN);
    else m.format->dequantize(m.strip(tokens[t] / kStripRows), tokens[t] % kStripRows, table.width, row);
  });
}

Activations Ops::prepare(const float* x, int count, Norm norm, const Projection& p) {
  const bool quantized = std::ranges::any_of(p.matrices, [](auto& m) { return m.format->block_values > 1; });
  float* normed = normed_.get<float>(norm.weight ? size_t(count) * p.width : 0);
  Panel* panels = panels_.get<Panel>(size_t(count) * divide_up(p.width, kPanel));
  const Activations prepared{count, p.width, norm.weight ? normed : x, panels};
  pool_.for_each(count, [&](int t, int) {
    const size_t at = size_t(t) * p.width;
    if (norm.weight) isa.rms_norm(x + at, norm.weight, p.width, norm.epsilon, normed + at);
    if (quantized) isa.quantize(prepared, t);
  });
  return prepared;
}

void Ops::project(const float* x, int count, Norm norm, const Projection& p, const float* residual, float* out) {
  const Timed timed{*this};
  const Activations prepared = prepare(x, count, norm, p);
  const int height = strips_per_item(p, count, pool_.threads());
  int items = 0;
  for (const Matrix& m : p.matrices) items += divide_up(m.strips(), height);
  pool_.for_each(items, [&](int item, int thread) {
    const Matrix* m = p.matrices.data();
    size_t column = 0;
    for (; item >= divide_up(m->strips(), height); m++) item -= divide_up(m->strips(), height), column += m->rows;
    float* sums = own_[thread].get<float>(size_t(count) * kStripRows);
    for (int strip = item * height; strip < std::min((item + 1) * height, m->strips()); strip++) {
      m->format->multiply(m->strip(strip), prepared, sums);
      const int top = strip * kStripRows, rows = std::min(kStripRows, m->rows - top);
      for (size_t t = 0, at = column + top; t < size_t(count); t++, at += p.rows) {
        const float* own = sums + t * kStripRows;
        if (residual) for (int r = 0; r < rows; r++) out[at + r] = own[r] + residual[at + r];
        else std::copy_n(own, rows, out + at);
      }
    }
  });
}

void Ops::swiglu(const float* x, int count, Norm norm, const Projection& gate_up, float* out) {
  const Timed timed{*this};
  const Activations prepared = prepare(x, count, norm, gate_up);
  const int strips = gate_up.matrices[0].strips(), width = gate_up.matrices[0].rows, size = count * kStripRows;
  const int height = strips_per_item(gate_up, count, pool_.threads());
  pool_.for_each(divide_up(strips, height), [&](int item, int thread) {
    const int first = item * height, own = std::min(height, strips - first);
    float* sums = own_[thread].get<float>(2 * size_t(own) * size);
    for (int i = 0; i < 2 * own; i++) {
      const Matrix& m = gate_up.matrices[i / own];
      m.format->multiply(m.strip(first + i % own), prepared, sums + size_t(i) * size);
    }
    isa.swiglu(sums, sums + size_t(own) * size, own * size, sums);
    for (int top = first * kStripRows; top < (first + own) * kStripRows; top += kStripRows) {
      for (size_t t = 0; t < size_t(count); t++, sums += kStripRows) {
        std::copy_n(sums, std::min(kStripRows, width - top), out + t * width + top);
      }
    }
  });
}

// Finishes Q, K and V in place (bias, head norms, RoPE), and writes K and V to the cache. An item is a KV head.
void Ops::place(float* qkv, size_t stride, const Heads& heads, const Window& window) {
  const Geometry& g = heads.geometry;
  const size_t size = g.head_size, pairs = size / 2, sharing = g.heads / g.kv_heads;
  const size_t step = g.rope_halves ? 1 : 2, partner = g.rope_halves ? pairs : 1;
  float* rotations = shared_.get<float>(window.count * size);  // For each token: cosines, then sines.
  pool_.for_each(window.count, [&](int t, int) {
    float* cos = rotations + t * size;
    for (size_t i = 0; i < pairs; i++) sincosf((window.start + t) * g.rope_frequencies[i], cos + pairs + i, cos + i);
  });
  pool_.for_each(g.kv_heads, [&](int kv_head, int) {
    for (size_t t = 0; t < size_t(window.count); t++) {
      const auto biased = [&](size_t head) {
        float* values = qkv + t * stride + head * size;
        for (size_t i = 0; heads.bias && i < size; i++) values[i] += heads.bias[head * size + i];
        return values;
      };
      const auto turned = [&](float* head, Norm norm, float scale) {
        const float *cos = rotations + t * size, *sin = cos + pairs;
        if (norm.weight) isa.rms_norm(head, norm.weight, size, norm.epsilon, head);
        for (size_t i = 0; i < pairs; i++) {
          const float a = head[i * step] * scale, b = head[i * step + partner] * scale;
          head[i * step] = a * cos[i] - b * sin[i];
          head[i * step + partner] = a * sin[i] + b * cos[i];
        }
        return head;
      };
      for (size_t i = 0; i < sharing; i++) turned(biased(kv_head * sharing + i), heads.q_norm, g.scale);
      const size_t slot = size_t(kv_head) * window.capacity + window.start + t, lane = slot % kKeyBlock;
      const float* key = turned(biased(g.heads + kv_head), heads.k_norm, 1);
      isa.to_halves(key, size, window.cache + (slot - lane) * size + lane, kKeyBlock);
      uint16_t* value = window.cache + (size_t(g.kv_heads) * window.capacity + slot) * size;
      isa.to_halves(biased(g.heads + g.kv_heads + kv_head), size, value, 1);
    }
  });
}

// A KV head's queries are listed token by token. With few of them, threads share out the spans of the cache; with
// many, the queries. The arithmetic is the same.
void Ops::attend(const float* qkv, size_t stride, const Geometry& g, const Window& window, float* out) {
  const size_t size = g.head_size;
  const int sharing = g.heads / g.kv_heads, queries = sharing * window.count;
  const int spans = divide_up(window.start + window.count, kSpanPositions);
  const size_t per_query = spans * (size + 2);
  const auto length = [&](int query) { return window.start + query / sharing + 1; };
  const auto at = [&](size_t head, size_t query, size_t row_size) {
    return query / sharing * row_size + (head * sharing + query % sharing) * size;
  };
  const auto run = [&](size_t head, int first, int last, int s, float* parts) {
    const int from = s * kSpanPositions;
    const uint16_t* keys = window.cache + (head * window.capacity + from) * size;
    Span span{0, int(size), keys, keys + size_t(g.kv_heads) * window.capacity * size};
    for (int query = first; query < last; query++) {
      if (length(query) <= from) continue;
      span.q[span.queries] = qkv + at(head, query, stride);
      span.lengths[span.queries] = std::min(length(query) - from, kSpanPositions);
      span.out[span.queries++] = parts + (query - first) * per_query + s * (size + 2);
      if (span.queries == kTileQueries || query + 1 == last) isa.attend(span), span.queries = 0;
    }
  };
  const auto finish = [&](size_t head, int first, int last, const float* parts) {
    for (int query = first; query < last; query++, parts += per_query) {
      join_spans(parts, divide_up(length(query), kSpanPositions), size, out + at(head, query, g.heads * size));
    }
  };

  if (queries <= kItemQueries && spans > 1) {
    const size_t per_head = queries * per_query;
    float* parts = shared_.get<float>(g.kv_heads * per_head);
    pool_.for_each(g.kv_heads * spans, [&](int item, int) {
      run(item / spans, 0, queries, item % spans, parts + item / spans * per_head);
    });
    pool_.for_each(g.kv_heads, [&](int head, int) { finish(head, 0, queries, parts + head * per_head); });
    return;
  }
  const int tiles = divide_up(queries, kItemQueries);
  pool_.for_each(g.kv_heads * tiles, [&](int item, int thread) {
    const int first = item % tiles * kItemQueries, last = std::min(first + kItemQueries, queries);
    float* parts = own_[thread].get<float>(kItemQueries * per_query);
    for (int s = 0; s < spans; s++) run(item / tiles, first, last, s, parts);
    finish(item / tiles, first, last, parts);
  });
}

void Ops::attention(const float* x, int count, Norm norm, const Projection& p, const Heads& heads,
                    std::span<const Window> windows, float* out) {
  float* qkv = qkv_.get<float>(size_t(count) * p.rows);
  project(x, count, norm, p, nullptr, qkv);
  const Timed timed{*this};
  for (const Window& window : windows) {
    place(qkv, p.rows, heads, window);
    attend(qkv, p.rows, heads.geometry, window, out);
    qkv += size_t(window.count) * p.rows;
    out += size_t(window.count) * heads.geometry.heads * heads.geometry.head_size;
  }
}

uint64_t Ops::read(const uint8_t* bytes, size_t count) {
  constexpr size_t kItem = 1 << 20;
  std::atomic<uint64_t> sum = 0;
  pool_.for_each(divide_up(count, kItem), [&](int item, int) {
    sum += isa.read(bytes + item * kItem, std::min(kItem, count - item * kItem));
  });
  return sum;
}

}  // namespace md
