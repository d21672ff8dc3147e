// The vector operations that the kernels are written over. MD_SIMD_HEADER names the file of one instruction set, which
// defines these:
//   kRegisters                    the number of vector registers, which sets the kernels' tile sizes
//   half_to_float, store_halves   convert one float16, and store a vector as float16s
//   load_f16, widen_u16           load one value into each lane
//   widen_u8, widen_i8            the same for bytes
//   multiply_add(a, b, c)         a * b + c, fused
//   shuffle_bytes(x, index)       x[index] within each 16 bytes, for indices below 16.
//   gather<N>(table, words, out)  each lane has a word of N indexes, and out[i] gets the entries of index i.
//                                 Sets of four lanes share the definition below.
//   store_i8(out, x)              stores 32 integers from -127 to 127 as bytes
//   pin(x)                        stops the compiler from regrouping a chain of sums, which would spill registers
// It also defines either `dot4` or `pair_products`, which dot.h describes. A set with wide permutes also defines
// permute<Entries>(table, at), which is table[at] in each 16-bit lane, for tables of up to MD_PERMUTED_ENTRIES.
#pragma once

#include MD_SIMD_HEADER

namespace md {
namespace {

MD_INLINE float multiply_add(float a, float b, float c) { return multiply_add(splat(a), splat(b), splat(c))[0]; }

#if MD_VECTOR_BYTES == 16
template <int Count> MD_INLINE void gather(const uint32_t* table, const uint32_t* words, U32xN* out) {
  MD_UNROLL for (int i = 0; i < Count; i++) {
    const auto entry = [=](int lane) MD_LAMBDA { return table[field<Count>(words[lane], i)]; };
    out[i] = U32xN{entry(0), entry(1), entry(2), entry(3)};
  }
}
#endif

// Shifts each byte so that bit `from` lands on bit `to`, and applies the mask.
MD_INLINE U8xN bits(U8xN x, int from, int to, uint8_t mask) {
  return U8xN(from >= to ? U16xN(x) >> (from - to) : U16xN(x) << (to - from)) & mask;
}

// Byte i of each lane, as a signed integer.
MD_INLINE F32xN byte_to_float(U8xN four, int i) { return to_float(I32xN(U32xN(four) << (24 - 8 * i)) >> 24); }

// Stops the compiler from keeping loaded values for later use, which would spill registers.
MD_INLINE void compiler_barrier() { asm volatile("" ::: "memory"); }

// How many streams of weights a matrix product reads at once, and how many bytes ahead it prefetches each. A distance of
// 0 leaves prefetching to the CPU. The values for AVX-512 are the fastest on a Zen 5, and the others on a Zen 3.
constexpr int kStreams = MD_VECTOR_BYTES == 64 ? 2 : 4;
constexpr int kPrefetchDistance = MD_VECTOR_BYTES == 64 ? 1536 : 0;

template <int Bytes> MD_INLINE void prefetch(const void* from, size_t offset) {
  MD_UNROLL for (int at = 0; at < Bytes; at += 64) __builtin_prefetch(static_cast<const char*>(from) + offset + at);
}

// How many vectors each of `count` rows of a tile may accumulate: a power of two up to `most`, such that all the sums
// fill at most three quarters of the registers.
constexpr int vectors_for(int count, int most) {
  return most == 1 || count * most <= kRegisters * 3 / 4 ? most : vectors_for(count, most / 2);
}

// Calls body<count>(), for a count from 1 to Max.
template <int Max, class Body> MD_INLINE void with_count(int count, const Body& body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_count<Max - 1>(count, body);
  }
  body.template operator()<Max>();
}

// Sums across lanes go through these types, whatever the instruction set's width, so that every set rounds them alike.
typedef float F32x4 __attribute__((vector_size(16)));
typedef uint32_t U32x4 __attribute__((vector_size(16)));

// Combines `Count` values into four, as a tree: first value i with value i + Count / 2, and so on.
template <class Four, int Count, class Combine> MD_INLINE Four fold(const void* values, Combine combine) {
  Four x[Count / 4];
  memcpy(x, values, sizeof x);
  MD_UNROLL for (int half = Count / 8; half > 0; half /= 2) {
    MD_UNROLL for (int i = 0; i < half; i++) x[i] = combine(x[i], x[i + half]);
  }
  return x[0];
}
template <class Four, int Count, class Combine> MD_INLINE auto reduce(const void* values, Combine combine) {
  const Four four = fold<Four, Count>(values, combine), two = combine(four, Four{four[2], four[3], four[0], four[1]});
  return combine(two, Four{two[1], two[0], two[3], two[2]})[0];
}
constexpr auto kSum = [](auto a, auto b) { return a + b; };
constexpr auto kMax = [](auto a, auto b) { return max(a, b); };

// The largest magnitude in a group of 32 values. As integers, NaNs and infinities are larger than any number.
MD_INLINE float largest_magnitude(const F32xN (&values)[2 * kParts]) {
  U32xN magnitudes{};
  MD_UNROLL for (const F32xN part : values) magnitudes = max(magnitudes, U32xN(part) & 0x7fffffff);
  return __builtin_bit_cast(float, reduce<U32x4, kLanes>(&magnitudes, kMax));
}

// The nearest integer, for |x| < 2^22: adding 1.5 * 2^23 pushes the fraction out of the mantissa.
MD_INLINE I32xN nearest(F32xN x) { return I32xN(U32xN(x + 0x1.8p23f) - 0x4b400000); }

// e^x, to about 2 units in the last place. It saturates near 1e-38 and 1e38, and keeps a NaN.
MD_INLINE F32xN exp(F32xN x) {
  x = min(splat(88.0f), max(splat(-87.0f), x));
  const I32xN n = nearest(x * 1.44269504f);
  const F32xN coarse = multiply_add(to_float(n), splat(-0.693359375f), x);
  const F32xN r = multiply_add(to_float(n), splat(2.12194440e-4f), coarse);  // x - n ln 2, in two parts.
  constexpr float kTerms[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f};
  F32xN series = splat(1 / 720.0f);
  MD_UNROLL for (const float term : kTerms) series = multiply_add(series, r, splat(term));
  return series * F32xN((U32xN(n) + 127) << 23);
}

}  // namespace
}  // namespace md
