#include "ops.h"

#include <cmath>

namespace md {
namespace {

constexpr int kSpanPositions = 256;  // A single token's attention is shared out in spans of this many.

int divide_up(size_t a, size_t b) { return int((a + b - 1) / b); }

// Long runs of weights stream best, and the last item to finish keeps every other thread waiting.
int rows_per_item(const Projection& p, int tokens, int threads) {
  const size_t row_bytes = p.row_bytes(p.matrices[0]), share = p.rows * row_bytes / (32 * size_t(threads) * tokens);
  return divide_up(std::clamp<size_t>(share, 32 << 10, 256 << 10), kTileRows * row_bytes) * kTileRows;
}

}  // namespace

void Ops::embed(const Projection& table, const uint32_t* tokens, int count, float* out) {
  const Matrix& m = table.matrices[0];
  for (int t = 0; t < count; t++, out += table.width) {
    // Tokens are lazy values, so this is the first place where one can be checked.
    if (tokens[t] >= uint32_t(m.rows)) std::fill_n(out, table.width, NAN);
    else m.format->dequantize(m.data + tokens[t] * table.row_bytes(m), table.width, out);
  }
}

Activations Ops::prepare(const float* x, int count, Norm norm, const Projection& p) {
  const size_t size = size_t(count) * p.width, groups = size / kGroup;
  const bool quantized = std::ranges::any_of(p.matrices, [](auto& m) { return m.format->block_values > 1; });
  float* normed = normed_.get<float>(norm.weight ? size : 0);
  float* scales = scales_.get<float>(4 * groups);
  const Activations prepared{
      count, p.width, norm.weight ? normed : x, quants_.get<int8_t>(size), scales, scales + groups, scales + 2 * groups};
  pool_.for_each(count, [&](int t, int) {
    const size_t at = size_t(t) * p.width;
    if (norm.weight) isa.rms_norm(x + at, norm.weight, p.width, norm.epsilon, normed + at);
    if (quantized) isa.quantize(prepared, t);
  });
  return prepared;
}

void Ops::multiply(const Projection& p, const Matrix& m, int top, int rows, const Activations& x, float* out,
                   size_t stride, int thread) {
  void* tile = own_[thread].tile.get<char>(x.tokens >= kTileTokens ? tile_bytes(p.width) : 0);
  m.format->multiply(m.data + top * p.row_bytes(m), rows, x, out, stride, tile);
}

void Ops::project(const float* x, int count, Norm norm, const Projection& p, const float* residual,
                  float* out) {
  const Activations prepared = prepare(x, count, norm, p);
  const int height = rows_per_item(p, count, pool_.threads());
  int items = 0;
  for (const Matrix& m : p.matrices) items += divide_up(m.rows, height);
  pool_.for_each(items, [&](int item, int thread) {
    const Matrix* m = p.matrices.data();
    size_t column = 0;
    for (; item >= divide_up(m->rows, height); m++) item -= divide_up(m->rows, height), column += m->rows;
    const int top = item * height, rows = std::min(height, m->rows - top);
    column += top;
    multiply(p, *m, top, rows, prepared, out + column, p.rows, thread);
    for (size_t t = 0; residual && t < size_t(count); t++) {
      for (int r = 0; r < rows; r++) out[t * p.rows + column + r] += residual[t * p.rows + column + r];
    }
  });
}

void Ops::swiglu(const float* x, int count, Norm norm, const Projection& gate_up, float* out) {
  const Activations prepared = prepare(x, count, norm, gate_up);
  const int height = rows_per_item(gate_up, count, pool_.threads()), width = gate_up.matrices[0].rows;
  pool_.for_each(divide_up(width, height), [&](int item, int thread) {
    const int top = item * height, rows = std::min(height, width - top);
    float* gate = own_[thread].floats.get<float>(2 * size_t(count) * rows);
    float* up = gate + size_t(count) * rows;
    multiply(gate_up, gate_up.matrices[0], top, rows, prepared, gate, rows, thread);
    multiply(gate_up, gate_up.matrices[1], top, rows, prepared, up, rows, thread);
    for (size_t t = 0; t < size_t(count); t++) isa.swiglu(gate + t * rows, up + t * rows, rows, out + t * width + top);
  });
}

// Finishes one token's Q, K and V in place (bias, head norms, RoPE), and writes K and V to the cache.
void Ops::place(float* qkv, int position, const Heads& weights, const Window& window, int thread) {
  const auto& [heads, kv_heads, size, q_scale, halves, frequencies] = weights.geometry;
  if (weights.bias) {
    for (int i = 0; i < (heads + 2 * kv_heads) * size; i++) qkv[i] += weights.bias[i];
  }
  const int pairs = size / 2, step = halves ? 1 : 2, partner = halves ? pairs : 1;
  float* cos = own_[thread].floats.get<float>(size);
  float* sin = cos + pairs;
  for (int i = 0; i < pairs; i++) sincosf(position * frequencies[i], sin + i, cos + i);
  for (int h = 0; h < heads + kv_heads; h++) {
    float* head = qkv + h * size;
    const Norm norm = h < heads ? weights.q_norm : weights.k_norm;
    if (norm.weight) isa.rms_norm(head, norm.weight, size, norm.epsilon, head);
    const float scale = h < heads ? q_scale : 1;
    for (int i = 0; i < pairs; i++) {
      const float a = head[i * step] * scale, b = head[i * step + partner] * scale;
      head[i * step] = a * cos[i] - b * sin[i];
      head[i * step + partner] = a * sin[i] + b * cos[i];
    }
  }
  for (size_t h = 0; h < size_t(2 * kv_heads); h++) {
    isa.to_halves(qkv + (heads + h) * size, size, window.cache + (h * window.capacity + position) * size);
  }
}

// An item is one KV head and one span of positions. Spans are joined as in flash attention.
void Ops::attend_one(const float* q, const Geometry& geometry, const Window& window, float* out) {
  const size_t size = geometry.head_size, kv_heads = geometry.kv_heads;
  const int queries = geometry.heads / kv_heads, spans = divide_up(window.start + 1, kSpanPositions);
  const size_t part = queries * (size + 2);  // An item's output, then its peaks, then its totals.
  float* parts = partial_.get<float>(kv_heads * spans * part);

  pool_.for_each(kv_heads * spans, [&](int item, int thread) {
    const int head = item / spans, from = item % spans * kSpanPositions;
    const uint16_t* keys = window.cache + (size_t(head) * window.capacity + from) * size;
    float* scores = own_[thread].floats.get<float>(4 * (kSpanPositions + 8));
    float* mine = parts + item * part;
    isa.attend({queries, int(size), std::min(kSpanPositions, window.start + 1 - from), q + head * queries * size, keys,
                keys + kv_heads * window.capacity * size, scores, mine, mine + queries * size,
                mine + queries * (size + 1)});
  });

  for (int h = 0; h < geometry.heads; h++, out += size) {
    const float* first = parts + size_t(h / queries) * spans * part;
    const float *peaks = first + queries * size + h % queries, *totals = peaks + queries;
    float peak = -INFINITY, total = 0;
    for (int s = 0; s < spans; s++) peak = std::max(peak, peaks[s * part]);
    std::fill_n(out, size, 0.0f);
    for (int s = 0; s < spans; s++) {
      const float weight = std::exp(peaks[s * part] - peak);
      total += weight * totals[s * part];
      for (size_t d = 0; d < size; d++) out[d] += weight * first[s * part + h % queries * size + d];
    }
    for (size_t d = 0; d < size; d++) out[d] /= total;
  }
}

// An item is one KV head and a tile of its queries, which are listed token by token.
void Ops::attend_many(const float* qkv, size_t stride, const Geometry& geometry, const Window& window, float* out) {
  const size_t size = geometry.head_size, kv_heads = geometry.kv_heads;
  const int sharing = geometry.heads / kv_heads, queries = sharing * window.count;
  const int tiles = divide_up(queries, kTileQueries);
  pool_.for_each(kv_heads * tiles, [&](int item, int thread) {
    const size_t head = item / tiles;
    const uint16_t* keys = window.cache + head * window.capacity * size;
    void* scratch = own_[thread].tile.get<char>(query_tile_bytes(size));
    QueryTile tile{int(size), keys, keys + kv_heads * window.capacity * size, scratch};
    for (int lane = 0; lane < kTileQueries; lane++) {
      const size_t query = std::min(item % tiles * kTileQueries + lane, queries - 1);
      const size_t token = query / sharing, column = (head * sharing + query % sharing) * size;
      tile.q[lane] = qkv + token * stride + column;
      tile.out[lane] = out + token * geometry.heads * size + column;
      tile.lengths[lane] = window.start + token + 1;
    }
    isa.attend_tile(tile);
  });
}

void Ops::attention(const float* x, int count, Norm norm, const Projection& p, const Heads& heads,
                    std::span<const Window> windows, float* out) {
  float* qkv = qkv_.get<float>(size_t(count) * p.rows);
  project(x, count, norm, p, nullptr, qkv);
  for (const Window& window : windows) {
    pool_.for_each(window.count, [&](int t, int thread) {
      place(qkv + size_t(t) * p.rows, window.start + t, heads, window, thread);
    });
    if (window.count == 1) attend_one(qkv, heads.geometry, window, out);
    else attend_many(qkv, p.rows, heads.geometry, window, out);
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
