// Exact dot products of integer weights with 8-bit activations. `Dot` has two forms, for two families of instructions:
//   prepare(quads)         the weights of one quad of each row, as the instructions need them
//   start, add             accumulate a `Partial` sum, of at most kMaxQuads quads
//   multiplier(four, i)    a sub-block's integer scale, from byte i of each lane
//   scale, scale_add       accumulate partial sums, times their multipliers, into a group's `Total`
// Weights of fewer than 8 bits are unsigned, and 8-bit weights are signed. A group's total is an exact integer, which
// is rounded to a float once. So both forms give the same bits.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

#ifndef MD_PAIR_PRODUCTS

// VNNI, NEON and portable code, where `dot4` adds a lane's four products to a 32-bit sum. VNNI needs unsigned weights,
// so 8-bit weights get 128 added, and the sum starts at -128 times the sum of the activations.
template <int Bits> struct Dot {
  static constexpr int kMaxQuads = 8;
  static constexpr bool kAdds128 = Bits == 8 && !kDotTakesSignedWeights;
  using Partial = I32xN;
  using Multiplier = F32xN;  // Floats multiply faster than 32-bit integers. Each product is below 2^24, so it is exact.
  using Total = F32xN;

  MD_INLINE U8xN prepare(U8xN quads) { return kAdds128 ? quads ^ 0x80 : quads; }
  MD_INLINE Partial start(U8xN weights, I8xN four, const Q8Activations& x, int g) {
    return dot4(kAdds128 ? I32xN(splat(x.sums_times_minus_128[g])) : I32xN{}, weights, four);
  }
  MD_INLINE void add(Partial& sum, U8xN weights, I8xN four) { sum = dot4(sum, weights, four); }

  MD_INLINE Multiplier multiplier(U8xN four, int i) { return byte_to_float(four, i); }
  MD_INLINE Multiplier one() { return splat(1.0f); }
  MD_INLINE Total scale(Partial sum, Multiplier by) { return to_float(sum) * by; }
  MD_INLINE Total scale_add(Partial sum, Multiplier by, Total total) { return multiply_add(to_float(sum), by, total); }
  MD_INLINE F32xN rounded(Total total) { return total; }
};

#else

// x86 without VNNI, where `pair_products` adds two neighbouring products: of bytes into 16 bits, and of 16-bit integers
// into 32 bits. The second step also applies the multiplier, which is in both halves of its lane.
template <int Bits> struct Dot {
  static constexpr int kMaxQuads = Bits == 8 ? 1 : 128 >> Bits;  // More would overflow 16 bits.
  using Partial = I16xN;
  using Multiplier = I16xN;
  using Total = I32xN;

  // The first step takes unsigned weights, so a signed weight gives its sign to the activation.
  struct Signed { U8xN magnitudes; I8xN signs; };
  MD_INLINE auto prepare(U8xN quads) {
    if constexpr (Bits == 8) return Signed{magnitudes(I8xN(quads)), I8xN(quads)};
    else return quads;
  }
  MD_INLINE Partial start(U8xN weights, I8xN four, const Q8Activations&, int) { return pair_products(weights, four); }
  MD_INLINE Partial start(const Signed& weights, I8xN four, const Q8Activations&, int) {
    return pair_products(weights.magnitudes, times_sign(four, weights.signs));
  }
  MD_INLINE void add(Partial& sum, U8xN weights, I8xN four) { add_pinned(sum, pair_products(weights, four)); }

  MD_INLINE Multiplier multiplier(U8xN four, int i) {
    return I16xN(shuffle_bytes(four, U8xN((lane_numbers() % 4 * 4 + uint32_t(i)) * 0x01010101))) >> 8;
  }
  MD_INLINE Multiplier one() { return I16xN{} + 1; }
  MD_INLINE Total scale(Partial sum, Multiplier by) { return pair_products(sum, by); }
  MD_INLINE Total scale_add(Partial sum, Multiplier by, Total total) { return total + scale(sum, by); }
  MD_INLINE F32xN rounded(Total total) { return to_float(total); }
};

#endif

}  // namespace
}  // namespace md
