// Any CPU. The compiler maps these 128-bit vectors to SSE2 or to plain NEON. simd.h describes the operations.
#pragma once

#define MD_VECTOR_BYTES 16
#include "vectors.h"

#define MD_LANES(Vector, count, value)               \
  Vector result;                                     \
  for (int i = 0; i < count; i++) result[i] = value; \
  return result

namespace md {
namespace {

constexpr int kRegisters = 16;

MD_INLINE uint16_t float_to_half(float x) {
  const uint32_t word = __builtin_bit_cast(uint32_t, x), sign = word >> 16 & 0x8000, rest = word & 0x7fffffff;
  if (rest >= 0x47800000) return sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00);  // NaN, or too large.
  if (rest < 0x38800000) return sign | uint32_t(__builtin_rintf(__builtin_fabsf(x) * 0x1p24f));  // Subnormal.
  return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;  // To nearest, ties to even.
}
MD_INLINE void store_halves(void* p, F32xN x) {
  for (int i = 0; i < 4; i++) store(static_cast<char*>(p) + 2 * i, float_to_half(x[i]));
}
MD_INLINE I32xN widen_u16(const void* p) { MD_LANES(I32xN, 4, load<uint16_t>(static_cast<const char*>(p) + 2 * i)); }
MD_INLINE I32xN widen_i8(const void* p) { MD_LANES(I32xN, 4, static_cast<const int8_t*>(p)[i]); }
MD_INLINE I32xN widen_u8(const void* p) { MD_LANES(I32xN, 4, static_cast<const uint8_t*>(p)[i]); }
MD_INLINE F32xN halves_to_floats(U32xN h) {
  const U32xN magnitude = (h & 0x7fff) << 13, non_finite = U32xN((h & 0x7c00) == 0x7c00) & 0x7f800000;
  return F32xN(U32xN(F32xN(magnitude) * 0x1p112f) | non_finite | (h & 0x8000) << 16);
}
MD_INLINE float half_to_float(uint16_t h) { return halves_to_floats(U32xN{h})[0]; }
MD_INLINE F32xN load_f16(const void* p) { return halves_to_floats(U32xN(widen_u16(p))); }
// Not fused, because a CPU without FMA would need a library call. So this set rounds unlike the others.
MD_INLINE F32xN multiply_add(F32xN a, F32xN b, F32xN c) { return a * b + c; }
MD_NOINLINE U8xN shuffle_bytes(U8xN x, U8xN index) {
  const auto byte = [&](int lane, int i) { return uint32_t(x[U32xN(index)[lane] >> 8 * i & 15]) << 8 * i; };
  const auto word = [&](int lane) { return byte(lane, 0) | byte(lane, 1) | byte(lane, 2) | byte(lane, 3); };
  return U8xN(U32xN{word(0), word(1), word(2), word(3)});
}
MD_INLINE void store_i8(int8_t* out, const I32xN (&x)[8]) {
  for (int i = 0; i < 32; i++) out[i] = int8_t(x[i / 4][i % 4]);
}
template <class T> MD_INLINE void pin(T&) {}

constexpr bool kDotTakesSignedWeights = true;
MD_INLINE I32xN dot4(I32xN sum, U8xN weights, I8xN x) {
  const auto even = [](auto bytes) { return I16xN(U16xN(bytes) << 8) >> 8; };
  const I32xN pairs = I32xN(even(weights) * even(x) + (I16xN(weights) >> 8) * (I16xN(x) >> 8));
  return sum + (I32xN(U32xN(pairs) << 16) >> 16) + (pairs >> 16);
}

}  // namespace
}  // namespace md
