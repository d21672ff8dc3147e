// NEON with the dot-product extension of Armv8.2. simd.h describes the operations.
#pragma once

#include <arm_neon.h>

#define MD_VECTOR_BYTES 16
#include "vectors.h"

namespace md {
namespace {

constexpr int kRegisters = 32;

MD_INLINE float half_to_float(uint16_t h) { return load<__fp16>(&h); }
MD_INLINE void store_halves(void* p, F32xN x) { store(p, vcvt_f16_f32(float32x4_t(x))); }
MD_INLINE F32xN load_f16(const void* p) { return F32xN(vcvt_f32_f16(load<float16x4_t>(p))); }
MD_INLINE I32xN widen_u16(const void* p) { return I32xN(vmovl_u16(load<uint16x4_t>(p))); }
MD_INLINE I32xN widen_i8(const void* p) {
  return I32xN(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p))))));
}
MD_INLINE I32xN widen_u8(const void* p) {
  return I32xN(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(p))))));
}
MD_INLINE F32xN multiply_add(F32xN a, F32xN b, F32xN c) {
  return F32xN(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
MD_INLINE U8xN shuffle_bytes(U8xN x, U8xN index) { return U8xN(vqtbl1q_u8(uint8x16_t(x), uint8x16_t(index))); }
MD_INLINE void store_i8(int8_t* out, const I32xN (&x)[8]) {
  const auto halves = [&](int i) { return int8x16_t(vuzp1q_s16(int16x8_t(x[i]), int16x8_t(x[i + 1]))); };
  MD_UNROLL for (int i = 0; i < 8; i += 4) store(out + 4 * i, vuzp1q_s8(halves(i), halves(i + 2)));
}
template <class T> MD_INLINE void pin(T& x) { asm("" : "+w"(x)); }

constexpr bool kDotTakesSignedWeights = true;
MD_INLINE I32xN dot4(I32xN sum, U8xN weights, I8xN x) {
  return I32xN(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(x)));
}

}  // namespace
}  // namespace md
