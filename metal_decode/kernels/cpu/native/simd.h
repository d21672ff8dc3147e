// 256-bit SIMD. Arithmetic uses the compiler's vector extensions. The few other operations have an AVX2 version and a
// portable one, so each kernel is written once. Everything here and in the headers that include it has internal linkage
// and uses no library templates, so that the linker can never give AVX2 code to the portable build.
#pragma once

#include <cstdint>
#include <cstring>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define MD_INLINE static inline __attribute__((always_inline))
#define MD_METHOD inline __attribute__((always_inline))
#define MD_UNROLL _Pragma("GCC unroll 16")
#define MD_KEEP_LOOP _Pragma("GCC unroll 1")
#ifdef __AVX2__
#define MD_UNROLL_LARGE MD_UNROLL
#else  // Where a vector takes several registers, unrolling the large loops takes minutes to compile.
#define MD_UNROLL_LARGE MD_KEEP_LOOP
#endif

namespace md {
namespace {

typedef float F32x8 __attribute__((vector_size(32)));
typedef int32_t I32x8 __attribute__((vector_size(32)));
typedef uint32_t U32x8 __attribute__((vector_size(32)));
typedef int16_t I16x16 __attribute__((vector_size(32)));
typedef uint16_t U16x16 __attribute__((vector_size(32)));
typedef uint8_t U8x32 __attribute__((vector_size(32)));
typedef int8_t I8x32 __attribute__((vector_size(32)));

template <class T> MD_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class T> MD_INLINE void store(void* to, T value) { memcpy(to, &value, sizeof value); }
template <class T> MD_INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> MD_INLINE T max(T a, T b) { return a > b ? a : b; }

MD_INLINE F32x8 splat(float x) { return F32x8{x, x, x, x, x, x, x, x}; }
MD_INLINE U8x32 splat4(uint32_t x) { return U8x32(U32x8{x, x, x, x, x, x, x, x}); }
MD_INLINE F32x8 to_float(I32x8 x) { return __builtin_convertvector(x, F32x8); }

// Shifts each byte so that bit `from` lands on bit `to`, and applies the mask.
MD_INLINE U8x32 bits(U8x32 x, int from, int to, uint8_t mask) {
  return U8x32(from >= to ? U16x16(x) >> (from - to) : U16x16(x) << (to - from)) & mask;
}

#ifdef __AVX2__

MD_INLINE float half_to_float(uint16_t h) { return _cvtsh_ss(h); }
MD_INLINE uint16_t float_to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
MD_INLINE F32x8 load_f16(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
MD_INLINE I32x8 widen_u16(const void* p) { return I32x8(_mm256_cvtepu16_epi32(load<__m128i>(p))); }
MD_INLINE I32x8 widen_u8(const uint8_t* p) { return I32x8(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(p)))); }
MD_INLINE F32x8 multiply_add(F32x8 a, F32x8 b, F32x8 c) { return _mm256_fmadd_ps(a, b, c); }
MD_INLINE F32x8 permute(F32x8 x, I32x8 index) { return _mm256_permutevar8x32_ps(x, __m256i(index)); }
// Byte `i` of each 32-bit lane, copied to each of that lane's bytes where `to` has a 1. The others are zero.
MD_INLINE U32x8 broadcast_byte(U8x32 x, int i, uint32_t to) {
  const U32x8 index = (U32x8{0, 4, 8, 12, 0, 4, 8, 12} + uint32_t(i)) * to | (0x01010101 - to) * 0x80;
  return U32x8(_mm256_shuffle_epi8(__m256i(x), __m256i(index)));
}
// Replaces each byte, which must be below 16, with table[byte].
MD_INLINE U8x32 look_up(const int8_t (&table)[16], U8x32 x) {
  return U8x32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(x)));
}
// Sums of neighbouring products: unsigned bytes by signed ones, signed by signed, and int16 by int16.
MD_INLINE I16x16 pair_products(U8x32 a, I8x32 b) { return I16x16(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
MD_INLINE I16x16 pair_products(I8x32 a, I8x32 b) {
  return pair_products(U8x32(_mm256_abs_epi8(__m256i(a))), I8x32(_mm256_sign_epi8(__m256i(b), __m256i(a))));
}
MD_INLINE I32x8 pair_products(I16x16 a, I16x16 b) { return I32x8(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
MD_INLINE I8x32 narrow(const I32x8 x[4]) {
  const __m256i packed = _mm256_packs_epi16(
      _mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])), _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3])));
  return I8x32(permute(F32x8(packed), I32x8{0, 4, 1, 5, 2, 6, 3, 7}));
}
// Stops the compiler from regrouping a chain of sums, which would spill every product to memory.
template <class T> MD_INLINE void pin(T& x) { asm("" : "+x"(x)); }
// An addition that is not regrouped either, and avoids the register move that GCC adds around `pin`.
MD_INLINE void add_in_place(I16x16& sum, I16x16 x) { asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(x)); }

#else

#define MD_LANES(Vector, count, value)               \
  Vector result;                                     \
  for (int i = 0; i < count; i++) result[i] = value; \
  return result

MD_INLINE float half_to_float(uint16_t h) {
  const uint32_t magnitude = uint32_t(h & 0x7fff) << 13;
  const float value = (h & 0x7c00) == 0x7c00 ? __builtin_bit_cast(float, magnitude | 0x7f800000)
                                             : __builtin_bit_cast(float, magnitude) * 0x1p112f;
  return h & 0x8000 ? -value : value;
}
MD_INLINE uint16_t float_to_half(float x) {
  const uint32_t word = __builtin_bit_cast(uint32_t, x), sign = word >> 16 & 0x8000, rest = word & 0x7fffffff;
  if (rest >= 0x47800000) return sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00);  // NaN, or too large.
  if (rest < 0x38800000) return sign | uint32_t(__builtin_rintf(__builtin_fabsf(x) * 0x1p24f));  // Subnormal.
  return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;  // To nearest, ties to even.
}
MD_INLINE I32x8 widen_u16(const void* p) { MD_LANES(I32x8, 8, load<uint16_t>((const char*)p + 2 * i)); }
MD_INLINE I32x8 widen_u8(const uint8_t* p) { MD_LANES(I32x8, 8, p[i]); }
MD_INLINE F32x8 load_f16(const void* p) { MD_LANES(F32x8, 8, half_to_float(load<uint16_t>((const char*)p + 2 * i))); }
MD_INLINE F32x8 multiply_add(F32x8 a, F32x8 b, F32x8 c) { return a * b + c; }
MD_INLINE U32x8 broadcast_byte(U8x32 x, int i, uint32_t to) { return (U32x8(x) >> 8 * i & 0xff) * to; }
MD_INLINE F32x8 permute(F32x8 x, I32x8 index) { MD_LANES(F32x8, 8, x[index[i]]); }
MD_INLINE U8x32 look_up(const int8_t (&table)[16], U8x32 x) { MD_LANES(U8x32, 32, table[x[i]]); }
MD_INLINE I16x16 even_bytes(I8x32 x) { return I16x16(U16x16(x) << 8) >> 8; }
MD_INLINE I16x16 pair_products(U8x32 a, I8x32 b) {
  return I16x16(U16x16(a) & 0xff) * even_bytes(b) + I16x16(U16x16(a) >> 8) * (I16x16(b) >> 8);
}
MD_INLINE I16x16 pair_products(I8x32 a, I8x32 b) {
  return even_bytes(a) * even_bytes(b) + (I16x16(a) >> 8) * (I16x16(b) >> 8);
}
MD_INLINE I32x8 pair_products(I16x16 a, I16x16 b) {
  return (I32x8(U32x8(a) << 16) >> 16) * (I32x8(U32x8(b) << 16) >> 16) + (I32x8(a) >> 16) * (I32x8(b) >> 16);
}
MD_INLINE I8x32 narrow(const I32x8 x[4]) { MD_LANES(I8x32, 32, int8_t(x[i / 8][i % 8])); }
template <class T> MD_INLINE void pin(T&) {}
MD_INLINE void add_in_place(I16x16& sum, I16x16 x) { sum += x; }

#endif

// Stops the compiler from keeping loaded values for later use, which would spill registers.
MD_INLINE void compiler_barrier() { asm volatile("" ::: "memory"); }

MD_INLINE float reduce_sum(F32x8 x) {
  x += permute(x, I32x8{4, 5, 6, 7, 0, 1, 2, 3});
  x += permute(x, I32x8{2, 3, 0, 1, 6, 7, 4, 5});
  return x[0] + x[1];
}

MD_INLINE float reduce_max(F32x8 x) {
  x = max(x, permute(x, I32x8{4, 5, 6, 7, 0, 1, 2, 3}));
  x = max(x, permute(x, I32x8{2, 3, 0, 1, 6, 7, 4, 5}));
  return max(x[0], x[1]);
}

// The nearest integer, for |x| < 2^22: adding 1.5 * 2^23 pushes the fraction out of the mantissa.
MD_INLINE I32x8 nearest(F32x8 x) { return I32x8(x + 0x1.8p23f) - 0x4b400000; }

// e^x, to about 2 units in the last place. It saturates near 1e-38 and 1e38, and keeps a NaN.
MD_INLINE F32x8 exp(F32x8 x) {
  x = min(splat(88.0f), max(splat(-87.0f), x));
  const I32x8 n = nearest(x * 1.44269504f);
  const F32x8 coarse = multiply_add(to_float(n), splat(-0.693359375f), x);
  const F32x8 r = multiply_add(to_float(n), splat(2.12194440e-4f), coarse);  // x - n ln 2, in two parts.
  constexpr float kTerms[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f};
  F32x8 series = splat(1 / 720.0f);
  MD_UNROLL for (const float term : kTerms) series = multiply_add(series, r, splat(term));
  return series * F32x8((U32x8(n) + 127) << 23);
}

}  // namespace
}  // namespace md
