// AVX-512 F and BW. This file is compiled twice, with and without VNNI. simd.h describes the operations.
#pragma once

#include <immintrin.h>

#define MD_VECTOR_BYTES 64
#include "vectors.h"

#include "gather_x86.h"

namespace md {
namespace {

constexpr int kRegisters = 32;

MD_INLINE float half_to_float(uint16_t h) { return _cvtsh_ss(h); }
MD_INLINE void store_halves(void* p, F32xN x) { store(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
MD_INLINE F32xN load_f16(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
MD_INLINE I32xN widen_u16(const void* p) { return I32xN(_mm512_cvtepu16_epi32(load<__m256i>(p))); }
MD_INLINE I32xN widen_i8(const void* p) { return I32xN(_mm512_cvtepi8_epi32(load<__m128i>(p))); }
MD_INLINE I32xN widen_u8(const void* p) { return I32xN(_mm512_cvtepu8_epi32(load<__m128i>(p))); }
MD_INLINE F32xN multiply_add(F32xN a, F32xN b, F32xN c) { return _mm512_fmadd_ps(a, b, c); }
MD_INLINE U8xN shuffle_bytes(U8xN x, U8xN index) { return U8xN(_mm512_shuffle_epi8(__m512i(x), __m512i(index))); }
template <int Count> MD_INLINE void gather(const uint32_t* table, const uint32_t* words, U32xN* out) {
  __m256i low[Count], high[Count];
  gather8(table, words, low), gather8(table, words + 8, high);
  MD_UNROLL for (int i = 0; i < Count; i++)
    out[i] = U32xN(_mm512_inserti64x4(_mm512_castsi256_si512(low[i]), high[i], 1));
}
// Larger tables take more permutes than `gather` takes loads.
#define MD_PERMUTED_ENTRIES 512
template <int Entries> MD_INLINE U16xN permute(const uint16_t* table, U16xN at) {
  if constexpr (Entries == 64) {
    return U16xN(_mm512_permutex2var_epi16(load<__m512i>(table), __m512i(at), load<__m512i>(table + 32)));
  } else {
    constexpr uint16_t kHalf = Entries / 2;
    const U16xN low = permute<kHalf>(table, at), high = permute<kHalf>(table + kHalf, at);
    const auto is_high = _mm512_test_epi16_mask(__m512i(at), __m512i(U16xN{} + kHalf));
    return U16xN(_mm512_mask_blend_epi16(is_high, __m512i(low), __m512i(high)));
  }
}
MD_INLINE void store_i8(int8_t* out, const I32xN (&x)[2]) {
  MD_UNROLL for (int i = 0; i < 2; i++) store(out + 16 * i, _mm512_cvtsepi32_epi8(__m512i(x[i])));
}
#ifdef __AVX512F__
template <class T> MD_INLINE void pin(T& x) { asm("" : "+v"(x)); }
#else  // The tests emulate the intrinsics, and no register then holds a vector.
template <class T> MD_INLINE void pin(T&) {}
#endif

#ifdef __AVX512VNNI__
constexpr bool kDotTakesSignedWeights = false;
MD_INLINE I32xN dot4(I32xN sum, U8xN weights, I8xN x) {
  return I32xN(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
}
#else
#define MD_PAIR_PRODUCTS
MD_INLINE I16xN pair_products(U8xN a, I8xN b) { return I16xN(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
MD_INLINE I32xN pair_products(I16xN a, I16xN b) { return I32xN(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
MD_INLINE void add_pinned(I16xN& sum, I16xN x) { sum += x, pin(sum); }
MD_INLINE U8xN magnitudes(I8xN x) { return U8xN(_mm512_abs_epi8(__m512i(x))); }
MD_INLINE I8xN times_sign(I8xN x, I8xN of) {
  return I8xN(_mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(of)), __m512i{}, __m512i(x)));
}
#endif

}  // namespace
}  // namespace md
