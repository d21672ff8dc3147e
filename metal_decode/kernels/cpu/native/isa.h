// The single-threaded inner loops, as a table that isa.cpp fills once for each instruction set.
//
// A token's result never depends on the tokens beside it: each output is one lane's chain of operations, in an order
// that only its own position fixes. Multiply-adds are written out, so the compiler has no rounding to choose.
#pragma once

#include <cstddef>
#include <cstdint>

namespace md {

constexpr int kGroup = 32;      // Activations share one 8-bit scale in groups of this many.
constexpr int kPanel = 256;     // A product takes this many columns at a time.
constexpr int kStripRows = 16;  // Matrices are kept in strips of this many rows, padded with zeros.

// A panel of one token, as quantized weights read it: value = scale * quant. Sums are of those rounded values.
struct alignas(64) Q8Activations {
  int8_t quants[kPanel];
  float scales[kPanel / kGroup], sums[kPanel / kGroup], half_sums[2 * kPanel / kGroup];
};

// The input of a matrix product: `tokens` rows of `n_cols` values.
struct Activations {
  int tokens, n_cols;
  const float* values;  // What F32, F16 and BF16 weights read.
  Q8Activations* panels;        // (panels, tokens)
};

struct Format {
  const char* name;
  int block_values, block_bytes;
  // Makes a strip from at most kStripRows of the file's rows. It takes the bytes of kStripRows rows.
  void (*pack)(const uint8_t* rows, int count, int n_cols, uint8_t* strip);
  // out[token * kStripRows + row] = strip[row] . x[token]. `out` is aligned to 64 bytes.
  void (*multiply)(const uint8_t* strip, const Activations& x, float* out);
  void (*dequantize)(const uint8_t* strip, int row, int n_cols, float* out);
};

// Keys lie in blocks of (head_dim, kKeyBlock), with a lane for each position. Values lie a position at a time.
constexpr int kKeyBlock = 16;
constexpr int kKvTilePositions = 256;  // Attention takes this many at a time, and joins them as flash attention does.
constexpr int kTileQueries = 4;

// A few queries that share one KV head, against one span of that head's cache.
struct KvTile {
  int queries, head_dim;
  const uint16_t *keys, *values;
  const float* q[kTileQueries];  // Already scaled.
  int skips[kTileQueries], lengths[kTileQueries];  // Each sees the positions between these: at least 1. Both ascend.
  // For each query: the values weighted by exp(score - peak) and summed; then the peak; then the sum of the weights.
  float* out[kTileQueries];
};

// Of a gate and an up. The first three are those of layers.py; then sigmoid(gate) * up.
enum class Activation { kSilu, kGelu, kSwigluOai, kSigmoid };

// One value head of a delta net, over some tokens. How its matrix lies is known to gated_delta.h alone.
struct DeltaHead {
  int tokens, size;          // `size` is a multiple of 8.
  const float *q, *k, *v;    // Each is (tokens, size), as `out` is.
  const float* rates;        // For each token: the decay, then beta.
  const float* before;
  float *after, *out;
};

struct Isa {
  const char* name;
  const Format* formats;  // Ends with a null name.
  void (*rms_norm)(const float* x, const float* weight, int n_cols, float epsilon, float* out);
  void (*quantize)(const Activations& x, int token);
  void (*activate)(Activation kind, const float* gate, const float* up, int count, float* out);  // A null `up` is ones.
  void (*softcap)(const float* x, float limit, int count, float* out);
  void (*to_halves)(const float* x, int count, uint16_t* out, int stride);
  void (*attend)(const KvTile& tile);
  void (*gated_delta_update)(const DeltaHead& head);
  uint64_t (*read)(const uint8_t* bytes, size_t count);  // Touches every byte, to measure bandwidth.
};

extern const Isa portable;
#ifdef __x86_64__
extern const Isa avx2;
#endif

}  // namespace md
