// Rounds keys and values, and writes them to the KV cache. isa.h has its layout.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

// Multiplies each group by the orthonormal Hadamard matrix, in five rounds of sums and differences of neighbours.
void hadamard(float* x, int count) {
  constexpr int kFours = kGroup / 4;
  for (int at = 0; at < count; at += kGroup) {
    F32x4 before[kFours], after[kFours];
    MD_UNROLL for (int i = 0; i < kFours; i++) after[i] = load<F32x4>(x + at + 4 * i);
    MD_UNROLL for (int round = 0; round < 5; round++) {
      MD_UNROLL for (int i = 0; i < kFours; i++) before[i] = after[i];
      MD_UNROLL for (int i = 0; i < kFours / 2; i++) {
        const F32x4 a = before[2 * i], b = before[2 * i + 1], even{a[0], a[2], b[0], b[2]}, odd{a[1], a[3], b[1], b[3]};
        after[i] = even + odd, after[kFours / 2 + i] = even - odd;
      }
    }
    MD_UNROLL for (int i = 0; i < kFours; i++) store(x + at + 4 * i, after[i] * 0.17677669f);
  }
}

MD_INLINE uint16_t to_half(float x) {
  uint16_t halves[kLanes];
  store_halves(halves, splat(x));
  return halves[0];
}

void store_f16(const float* x, int count, uint16_t* out, int stride) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    uint16_t halves[kLanes];
    store_halves(stride == 1 ? out + i : halves, load<F32xN>(x + i));
    if (stride == 1) continue;
    MD_UNROLL for (int lane = 0; lane < kLanes; lane++) out[(i + lane) * stride] = halves[lane];
  }
  for (; i < count; i++) out[i * stride] = to_half(x[i]);
}

// Rounds each group to multiples of its stored magnitude / 127. A NaN or an infinity ends up in that magnitude.
void store_q8_0(const float* x, int count, int8_t* out, int stride, uint16_t* magnitudes) {
  for (int at = 0; at < count; at += kGroup, magnitudes += kKeyBlock) {
    F32xN values[2 * kParts];
    MD_UNROLL for (int i = 0; i < 2 * kParts; i++) values[i] = load<F32xN>(x + at + kLanes * i);
    *magnitudes = to_half(largest_magnitude(values));
    const float largest = half_to_float(*magnitudes), inverse = largest > 0 ? 127 / largest : 0;
    I32xN integers[2 * kParts];
    MD_UNROLL for (int i = 0; i < 2 * kParts; i++)
      integers[i] = nearest(min(max(values[i] * inverse, splat(-127.0f)), splat(127.0f)));
    int8_t bytes[kGroup];
    store_i8(stride == 1 ? out + at : bytes, integers);
    if (stride == 1) continue;
    MD_UNROLL for (int i = 0; i < kGroup; i++) out[(at + i) * stride] = bytes[i];
  }
}

void store_kv(const float* x, int head_dim, CacheType type, bool is_key, uint8_t* block, int position) {
  const int first = is_key ? position : position * head_dim, stride = is_key ? kKeyBlock : 1;
  if (type == CacheType::kF16) return store_f16(x, head_dim, reinterpret_cast<uint16_t*>(block) + first, stride);
  uint16_t* magnitudes = reinterpret_cast<uint16_t*>(block + kKeyBlock * head_dim) + position;
  store_q8_0(x, head_dim, reinterpret_cast<int8_t*>(block) + first, stride, magnitudes);
}

}  // namespace
}  // namespace md
