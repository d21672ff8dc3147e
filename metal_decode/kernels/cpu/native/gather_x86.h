// A table lookup for eight lanes, shared by AVX2 and AVX-512. Eight broadcasts and blends are faster than the gather
// instruction on AMD's CPUs, and on Intel's with the microcode against Downfall.
#pragma once

namespace md {
namespace {

template <int Stride, class Index> MD_INLINE __m256i gather8(const uint32_t* table, const Index* indexes) {
  const auto entry = [=](int lane) MD_LAMBDA { return _mm256_set1_epi32(table[indexes[Stride * lane]]); };
  const auto pair = [=](int lane) MD_LAMBDA { return _mm256_blend_epi32(entry(lane), entry(lane + 1), 0xaa); };
  const auto four = [=](int lane) MD_LAMBDA { return _mm256_blend_epi32(pair(lane), pair(lane + 2), 0xcc); };
  return _mm256_blend_epi32(four(0), four(4), 0xf0);
}

}  // namespace
}  // namespace md
