// AVX2 with FMA and F16C. simd.h describes the operations.
#pragma once

#include <immintrin.h>

#define MD_VECTOR_BYTES 32
#include "vectors.h"

#include "gather_x86.h"

namespace md {
namespace {

constexpr int kRegisters = 16;

MD_INLINE float half_to_float(uint16_t h) { return _cvtsh_ss(h); }
MD_INLINE void store_halves(void* p, F32xN x) { store(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
MD_INLINE F32xN load_f16(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
MD_INLINE I32xN widen_u16(const void* p) { return I32xN(_mm256_cvtepu16_epi32(load<__m128i>(p))); }
MD_INLINE I32xN widen_i8(const void* p) { return I32xN(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p)))); }
MD_INLINE I32xN widen_u8(const void* p) { return I32xN(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(p)))); }
MD_INLINE F32xN multiply_add(F32xN a, F32xN b, F32xN c) { return _mm256_fmadd_ps(a, b, c); }
MD_INLINE U8xN shuffle_bytes(U8xN x, U8xN index) { return U8xN(_mm256_shuffle_epi8(__m256i(x), __m256i(index))); }
template <int Count> MD_INLINE void gather(const uint32_t* table, const uint32_t* words, U32xN* out) {
  __m256i entries[Count];
  gather8(table, words, entries);
  MD_UNROLL for (int i = 0; i < Count; i++) out[i] = U32xN(entries[i]);
}
MD_INLINE void store_i8(int8_t* out, const I32xN (&x)[4]) {
  const __m256i packed = _mm256_packs_epi16(
      _mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])), _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3])));
  store(out, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
template <class T> MD_INLINE void pin(T& x) { asm("" : "+x"(x)); }

#define MD_PAIR_PRODUCTS
MD_INLINE I16xN pair_products(U8xN a, I8xN b) { return I16xN(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
MD_INLINE I32xN pair_products(I16xN a, I16xN b) { return I32xN(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
// Written in assembly to avoid the register move that GCC adds around `pin`.
MD_INLINE void add_pinned(I16xN& sum, I16xN x) { asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(x)); }
MD_INLINE U8xN magnitudes(I8xN x) { return U8xN(_mm256_abs_epi8(__m256i(x))); }
MD_INLINE I8xN times_sign(I8xN x, I8xN of) { return I8xN(_mm256_sign_epi8(__m256i(x), __m256i(of))); }

}  // namespace
}  // namespace md
