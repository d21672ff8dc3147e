// Turns packed integers and halves into floats, with no conversion instruction.
//
// Apple's GPUs convert an integer to a float at a quarter of the rate of an fma, but widen a half operand for free.
// So an integer is masked into 16 bits, and those are read as a half. There are two forms, which give the same bits:
//
//   subnormal  An integer n below 1024, read as a half, is the subnormal number n / 2^24. This form is cheaper, but
//              Metal allows a GPU to flush subnormals to zero.
//   normal     With the exponent bits of 1024 set, the half is n + 1024. This form needs no subnormal half at all.
//
// Every `subnormal` parameter is a constant once its function is inlined.

// Even safe math may fuse a multiplication with an addition, and need not do so alike at each width. This file is the
// first of every kernel, so from here on only metal::fma is fused.
#pragma METAL fp contract(off)

#define MD_UNROLL _Pragma("clang loop unroll(full)")

// The value of a half. A block's scale is often subnormal. The normal form then sets its lowest exponent bit, widens
// it, and subtracts the 2^-14 that the bit added to its magnitude.
inline float md_widen(ushort bits, bool subnormal) {
  if (subnormal) {
    return float(as_type<half>(bits));
  }
  const ushort added = ushort((bits & 0x7c00) == 0 ? (bits & 0x8000) | 0x0400 : 0);
  return float(as_type<half>(ushort(bits | added))) - float(as_type<half>(added));
}

// The integers in the low and the high 16 bits of a word, each divided by md_unit(0, subnormal).
inline float2 md_integers(uint pair, bool subnormal) {
  return subnormal ? float2(as_type<half2>(pair)) : float2(as_type<half2>(pair | 0x64006400u)) - 1024.0f;
}

// The power of two that turns a result of md_integers into the value of a bit field that starts at bit `shift`.
// Shifts also run at a quarter rate, so a field stays where it is, and its scale is multiplied by this instead.
inline float md_unit(uint shift, bool subnormal) {
  return as_type<float>(((subnormal ? 151u : 127u) - shift) << 23);
}

// From each of a word's four bytes, the field of `bits` bits at `shift`, divided by md_unit(shift, subnormal).
inline float4 md_fields(uint word, uint bits, uint shift, bool subnormal) {
  const uint mask = (((1u << bits) - 1u) * 0x10001u) << shift;
  const float2 bytes_0_2 = md_integers(word & mask, subnormal);
  const float2 bytes_1_3 = md_integers((word >> 8) & mask, subnormal);
  return float4(bytes_0_2.x, bytes_1_3.x, bytes_0_2.y, bytes_1_3.y);
}
