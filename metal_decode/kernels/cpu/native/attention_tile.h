// Attention for prefill. Sixteen queries take a lane each, so scores and outputs are both small matrix
// products with no sums across lanes, and softmax runs down the lanes, a block of positions at a time.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

struct Lanes {
  F32x8 strip[kTileQueries / 8];
};

// out[i] += sum over j < count of a[i * row_step + j * step] * b[j], for four rows i.
MD_INLINE void add_products(const float* a, size_t row_step, size_t step, const Lanes* b, int count, Lanes* out) {
  Lanes sums[4] = {out[0], out[1], out[2], out[3]};
  for (int j = 0; j < count; j++) {
    MD_UNROLL for (int i = 0; i < 4; i++) {
      MD_UNROLL for (int s = 0; s < 2; s++) sums[i].strip[s] += b[j].strip[s] * a[i * row_step + j * step];
    }
  }
  MD_UNROLL for (int i = 0; i < 4; i++) out[i] = sums[i];
}

// Converts `count` values, and follows them with zeros for `add_products` to overrun into.
MD_INLINE void widen(const uint16_t* halves, size_t count, size_t zeros, float* out) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) store(out + i, load_halves(halves + i));
  for (; i < count; i++) out[i] = half_to_float(halves[i]);
  memset(out + count, 0, zeros * sizeof(float));
}

void attend_tile(const QueryTile& tile) {
  const size_t size = tile.head_size;
  Lanes* q = static_cast<Lanes*>(tile.scratch);
  Lanes* out = q + size;  // Rounded up to four rows.
  Lanes* scores = out + size + 2;
  float* wide = reinterpret_cast<float*>(scores + kTilePositions);
  Lanes peaks, totals{}, lengths;
  for (int lane = 0; lane < kTileQueries; lane++) {
    for (size_t d = 0; d < size; d++) q[d].strip[lane / 8][lane % 8] = tile.q[lane][d];
    lengths.strip[lane / 8][lane % 8] = tile.lengths[lane];
    peaks.strip[lane / 8][lane % 8] = -__builtin_inff();
  }
  memset(out, 0, (size + 2) * sizeof(Lanes));

  const int longest = tile.lengths[kTileQueries - 1];
  for (int from = 0; from < longest; from += kTilePositions) {
    const int count = lesser(kTilePositions, longest - from);
    widen(tile.keys + from * size, count * size, 3 * size, wide);
    memset(scores, 0, kTilePositions * sizeof(Lanes));
    for (int p = 0; p < count; p += 4) add_products(wide + p * size, size, 1, q, size, scores + p);

    for (int s = 0; s < 2; s++) {
      const auto sees = [&](int p) { return splat(from + p) < lengths.strip[s]; };
      F32x8 peak = peaks.strip[s];
      for (int p = 0; p < count; p++) peak = sees(p) ? greater(peak, scores[p].strip[s]) : peak;
      const F32x8 fade = exponential(peaks.strip[s] - peak);  // Of what earlier blocks added.
      peaks.strip[s] = peak;
      totals.strip[s] *= fade;
      for (size_t d = 0; d < size; d++) out[d].strip[s] *= fade;
      for (int p = 0; p < count; p++) {
        scores[p].strip[s] = sees(p) ? exponential(scores[p].strip[s] - peak) : F32x8{};
        totals.strip[s] += scores[p].strip[s];
      }
    }

    widen(tile.values + from * size, count * size, 2, wide);
    for (size_t d = 0; d < size; d += 4) add_products(wide + d, 1, size, scores, count, out + d);
  }

  for (size_t d = 0; d < size; d++) {
    MD_UNROLL for (int s = 0; s < 2; s++) out[d].strip[s] /= totals.strip[s];
    for (int lane = 0; lane < kTileQueries; lane++) tile.out[lane][d] = out[d].strip[lane / 8][lane % 8];
  }
}

}  // namespace
}  // namespace md
