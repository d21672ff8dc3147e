// The single-threaded inner loops, as a table that isa.cpp fills once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace md {

constexpr int kGroup = 32;      // Activations share one 8-bit scale in groups of this many.
constexpr int kTileRows = 16;   // Prefill unpacks this many rows at once; row ranges start on multiples.
constexpr int kTileTokens = 4;  // And multiplies them by this many tokens at once.

// The input of a matrix product: `tokens` rows of `width` values.
struct Activations {
  int tokens, width;
  const float* values;  // What F32, F16 and BF16 weights read.
  // What quantized weights read: value = scale * quant. Sums are of those rounded values.
  int8_t* quants;
  float* scales;     // One for each group.
  float* sums;       // One for each group.
  float* half_sums;  // Two for each group.
};

// Bytes of scratch that `Format::multiply` needs for rows of this width, when there are many tokens.
constexpr size_t tile_bytes(int width) { return size_t(kTileRows) * width * 2; }

struct Format {
  const char* name;
  int block_values, block_bytes;
  // out[token * stride + row] = weights[row] . x[token], for `rows` consecutive rows.
  void (*multiply)(const uint8_t* weights, int rows, const Activations& x, float* out, size_t stride, void* tile);
  void (*dequantize)(const uint8_t* row, int width, float* out);
};

// The queries that share one KV head, against a span of that head's cache.
struct Span {
  int queries, head_size, length;
  const float* q;  // (queries, head_size), already scaled.
  const uint16_t *keys, *values;
  float* scores;  // Scratch: 4 * (length + 8).
  float* out;     // (queries, head_size): the values weighted by exp(score - peak), and summed.
  float *peaks, *totals;  // For each query: its highest score, and the sum of its weights.
};

constexpr int kTileQueries = 16, kTilePositions = 32;

// Queries of a prompt that share one KV head, each against the first `lengths[i]` positions of its cache.
// Lengths ascend. Unused lanes repeat the last query.
struct QueryTile {
  int head_size;
  const uint16_t *keys, *values;
  void* scratch;
  const float* q[kTileQueries];
  float* out[kTileQueries];
  int lengths[kTileQueries];
};

constexpr size_t query_tile_bytes(size_t head_size) {
  return sizeof(float) * (kTileQueries * (2 * head_size + 2 + kTilePositions) + (kTilePositions + 3) * head_size);
}

struct Isa {
  const char* name;
  const Format* formats;  // Ends with a null name.
  void (*rms_norm)(const float* x, const float* weight, int width, float epsilon, float* out);
  void (*quantize)(const Activations& x, int token);
  void (*swiglu)(const float* gate, const float* up, int count, float* out);
  void (*to_halves)(const float* x, int count, uint16_t* out);
  void (*attend)(const Span& span);
  void (*attend_tile)(const QueryTile& tile);
  uint64_t (*read)(const uint8_t* bytes, size_t count);  // Touches every byte, to measure bandwidth.
};

extern const Isa portable;
#ifdef __x86_64__
extern const Isa avx2;
#endif

}  // namespace md
