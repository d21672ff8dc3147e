// A table lookup for eight lanes, shared by AVX2 and AVX-512. Inserting one entry at a time is faster than the gather
// instruction on AMD's CPUs, and on Intel's with the microcode against Downfall. The number of loads limits the speed,
// so each word of indexes is loaded once.
#pragma once

namespace md {
namespace {

template <int Count> MD_INLINE void gather4(const uint32_t* table, const uint32_t* words, __m128i (&out)[Count]) {
  MD_UNROLL for (int lane = 0; lane < 4; lane++) {
    uint32_t word = words[lane];
    asm("" : "+r"(word));  // Otherwise GCC loads each index on its own.
    MD_UNROLL for (int i = 0; i < Count; i++) {
      const uint32_t entry = table[field<Count>(word, i)];
      out[i] = lane == 0 ? _mm_cvtsi32_si128(entry) : lane == 1 ? _mm_insert_epi32(out[i], entry, 1)
             : lane == 2 ? _mm_insert_epi32(out[i], entry, 2) : _mm_insert_epi32(out[i], entry, 3);
    }
  }
}

template <int Count> MD_INLINE void gather8(const uint32_t* table, const uint32_t* words, __m256i (&out)[Count]) {
  __m128i low[Count], high[Count];
  gather4(table, words, low), gather4(table, words + 4, high);
  MD_UNROLL for (int i = 0; i < Count; i++) out[i] = _mm256_set_m128i(high[i], low[i]);
}

}  // namespace
}  // namespace md
