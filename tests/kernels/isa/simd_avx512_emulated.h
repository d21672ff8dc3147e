// simd_avx512.h for a CPU that has only AVX2. SIMDe emulates its intrinsics.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512.h>

#include <bit>

// Inlining the emulation into every kernel would take minutes to compile.
template <auto Intrinsic, class... Arguments> static __attribute__((noinline)) auto outlined(Arguments... arguments) {
  return Intrinsic(arguments...);
}
#define _mm512_abs_epi8 outlined<simde_mm512_abs_epi8>
#define _mm512_cvtsepi32_epi8 outlined<simde_mm512_cvtsepi32_epi8>
#define _mm512_dpbusd_epi32 outlined<simde_mm512_dpbusd_epi32>
#define _mm512_fmadd_ps outlined<simde_mm512_fmadd_ps>
#define _mm512_castsi256_si512 outlined<simde_mm512_castsi256_si512>
#undef _mm512_inserti64x4
#define _mm512_inserti64x4 simde_mm512_inserti64x4
#define _mm512_madd_epi16 outlined<simde_mm512_madd_epi16>
#define _mm512_maddubs_epi16 outlined<simde_mm512_maddubs_epi16>
#define _mm512_mask_blend_epi16 outlined<simde_mm512_mask_blend_epi16>
#define _mm512_mask_sub_epi8 outlined<simde_mm512_mask_sub_epi8>
#define _mm512_movepi8_mask outlined<simde_mm512_movepi8_mask>
#define _mm512_permutex2var_epi16 outlined<simde_mm512_permutex2var_epi16>
#define _mm512_shuffle_epi8 outlined<simde_mm512_shuffle_epi8>
#define _mm512_test_epi16_mask outlined<simde_mm512_test_epi16_mask>

// SIMDe 0.7.4 lacks these five conversions. Each is its 256-bit form, applied to both halves.
template <class Result, class Half, class Whole, class Convert> static Result by_halves(Whole x, Convert convert) {
  struct In { Half low, high; };
  const In in = std::bit_cast<In>(x);
  struct { decltype(convert(in.low)) low, high; } out{convert(in.low), convert(in.high)};
  return std::bit_cast<Result>(out);
}
#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps(x) by_halves<__m512, __m128i>(x, [](__m128i half) { return _mm256_cvtph_ps(half); })
#define _mm512_cvtps_ph(x, mode) by_halves<__m256i, __m256>(x, [](__m256 half) { return _mm256_cvtps_ph(half, mode); })
#define _mm512_cvtepu16_epi32(x) \
  by_halves<__m512i, __m128i>(x, [](__m128i half) { return _mm256_cvtepu16_epi32(half); })
#define _mm512_cvtepu8_epi32(x) \
  by_halves<__m512i, int64_t>(x, [](int64_t half) { return _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(half)); })
#define _mm512_cvtepi8_epi32(x) \
  by_halves<__m512i, int64_t>(x, [](int64_t half) { return _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(half)); })

#ifdef MD_EMULATES_VNNI
#define __AVX512VNNI__ 1
#endif
#include "simd_avx512.h"
