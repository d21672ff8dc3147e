// The single-threaded inner loops, as a table that isa.cpp fills once for each instruction set.
//
// The loops are batch-invariant: each output is accumulated in an order that does not depend on the other tokens.
// They are compiled with -ffp-contract=off, so only explicit multiply-adds are fused.
#pragma once

#include <cstddef>
#include <cstdint>

namespace md {

constexpr int kGroup = 32;      // Activations are quantized to 8 bits, with one scale for each group of this many.
constexpr int kPanel = 256;     // A matrix product works on one panel, of this many columns, at a time.
constexpr int kStripRows = 16;  // Matrices are kept in strips of this many rows, padded with zeros.

// One panel of one token's activations: value = scale * quant. The sums add up each group, and each half of a group.
struct alignas(64) Q8Activations {
  int8_t quants[kPanel];
  float scales[kPanel / kGroup], sums[kPanel / kGroup], half_sums[2 * kPanel / kGroup];
  uint32_t sums_times_minus_128[kPanel / kGroup];  // Of the quants, without the scale.
};

// The input of a matrix product: `tokens` rows of `n_cols` values.
struct Activations {
  int tokens, n_cols;
  const float* values;    // Read by F32, F16 and BF16 weights.
  Q8Activations* panels;  // (panels, tokens). Read by quantized weights.
};

// Up to Format::streams consecutive strips of a matrix, which are `stride` bytes apart.
struct Strips {
  const uint8_t* first;
  size_t stride;
  int count;
  const uint32_t* codebook;  // Only for the types of codebooks.h.
};

struct Format {
  const char* name;
  int block_values, block_bytes, codebook_entries;
  // A core reads memory fastest as several long sequential streams. So a matrix's strips are dealt out in turn to this
  // many separate regions, and are multiplied this many at a time.
  int streams;
  // Packs `count` <= kStripRows of the file's rows into a strip, which always has room for kStripRows rows.
  void (*pack)(const uint8_t* rows, int count, int n_cols, uint8_t* strip);
  // `out` is (strips, tokens, kStripRows), and is aligned to 64 bytes.
  void (*multiply)(Strips strips, const Activations& x, float* out);
  void (*dequantize)(Strips strip, int row, int n_cols, float* out);
};

// The KV cache has blocks of kKeyBlock positions. A block of keys is (head_dim, kKeyBlock), with a lane for each
// position, and a block of values is (kKeyBlock, head_dim). An f16 cache holds float16s. A q8_0 cache holds int8s, and
// each block ends with the largest magnitude of each group, as float16s: (head_dim / kGroup, kKeyBlock).
enum class CacheType { kF16, kQ8_0 };
constexpr int kKeyBlock = 16;
static constexpr size_t kv_block_bytes(CacheType type, size_t head_dim) {
  return head_dim * (type == CacheType::kF16 ? 2 * kKeyBlock : kKeyBlock + 2 * kKeyBlock / kGroup);
}
constexpr int kKvTilePositions = 256;  // Attention runs tile by tile and merges the results, as in flash attention.
constexpr int kTileQueries = 4;

// Up to kTileQueries queries that share one KV head (GQA), and one tile of that head's KV cache.
struct KvTile {
  int queries, head_dim;
  CacheType type;
  const uint8_t *keys, *values;
  const uint8_t* next_keys;  // Only prefetched: the keys that this thread is likely to read next.
  const float* q[kTileQueries];  // Already scaled.
  int begins[kTileQueries], ends[kTileQueries];  // Query i sees [begins[i], ends[i]), never empty. Both ascend.
  // Each query's partial result: the sum of exp(score - max) * value; then the max; then the sum of exp(score - max).
  float* out[kTileQueries];
};

// Functions of (gate, up). The first three are defined in layers.py, and kSigmoid is sigmoid(gate) * up.
enum class Activation { kSilu, kGelu, kSwigluOai, kSigmoid };

// One value head of a Gated DeltaNet layer, over several tokens. Only gated_delta.h knows the state matrix's layout.
struct DeltaHead {
  int tokens, head_dim;    // `head_dim` is a multiple of 8.
  const float *q, *k, *v;  // Each is (tokens, head_dim), and so is `out`.
  const float* gates;      // (tokens, 2): the decay, then beta.
  const float* before;     // The state matrix before these tokens. `after` receives the updated one.
  float *after, *out;
};

struct Isa {
  const char* name;
  const Format* formats;  // Ends with a null name.
  void (*rms_norm)(const float* x, const float* weight, int n_cols, float epsilon, float* out);
  void (*quantize)(const Activations& x, int token);
  void (*activate)(Activation kind, const float* gate, const float* up, int count, float* out);  // A null `up` means 1.
  void (*softcap)(const float* x, float limit, int count, float* out);
  void (*hadamard)(float* x, int count);  // Rotates each kGroup values. Rotating twice restores them.
  // Writes one head's key or value to `position` of a block of the KV cache.
  void (*store_kv)(const float* x, int head_dim, CacheType type, bool is_key, uint8_t* block, int position);
  void (*attend)(const KvTile& tile);
  void (*gated_delta_update)(const DeltaHead& head);
  uint64_t (*read)(const uint8_t* bytes, size_t count);  // Touches every byte, to measure bandwidth.
};

extern const Isa portable, avx2, avx512, avx512_vnni, neon;  // A build has those of its architecture.

}  // namespace md
