// GGUF's quantized types. Each is unpacked here and nowhere else.
//
// Each struct holds one block of each of a strip's 16 rows, interleaved so that each row has a 32-bit SIMD lane.
// `pack` copies in one row's block from the file. The other methods read rows 0-7 (h = 0) or rows 8-15 (h = 1):
//   quad(g, q, h)    the integers of columns 4q to 4q + 3 of group g, where a group is 32 columns
//   scale(h)         with several groups also multiplier(sub, h), which is in both 16-bit halves of each lane
//   minimum(sub, h)  with several groups also minimum_scale(h)
// In sub-block `sub`, of kSubBlock columns, weight = scale * multiplier * integer - minimum_scale * minimum.
// Groups that are kPeriod apart unpack alike. 8-bit integers are signed, and have no minimum.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

// Two bytes of each row, usually a float16.
struct Halves {
  uint16_t rows[kStripRows];
  void pack(int row, const uint8_t* from) { rows[row] = load<uint16_t>(from); }
  MD_METHOD F32x8 operator()(int h) const { return load_f16(rows + 8 * h); }
};

// 4 * Count bytes of each row.
template <int Count> struct Words {
  uint32_t rows[Count][kStripRows];
  void pack(int row, const uint8_t* from) {
    MD_UNROLL for (int i = 0; i < Count; i++) rows[i][row] = load<uint32_t>(from + 4 * i);
  }
  MD_METHOD U8x32 operator()(int i, int h) const { return load<U8x32>(rows[i] + 8 * h); }
};

// half d; int8 q[32]
struct Q8_0 {
  static constexpr int kGroups = 1, kSubBlock = 32, kBits = 8;
  Halves d;
  Words<8> integers;

  void pack(int row, const uint8_t* block) { d.pack(row, block), integers.pack(row, block + 2); }
  MD_METHOD I8x32 quad(int, int q, int h) const { return I8x32(integers(q, h)); }
  MD_METHOD F32x8 scale(int h) const { return d(h); }
  MD_METHOD F32x8 minimum(int, int) const { return F32x8{}; }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: half d; [half min]; [uint32 fifth bits]; 16 bytes whose low nibbles are
// values 0-15 and whose high nibbles are values 16-31. Without a minimum, the integers are centred.
template <int Bits, bool HasMinimum> struct Nibbles {
  static constexpr int kGroups = 1, kSubBlock = 32, kBits = Bits;
  Halves d[1 + HasMinimum];
  Words<Bits> words;

  void pack(int row, const uint8_t* block) {
    for (int i = 0; i <= HasMinimum; i++) d[i].pack(row, block + 2 * i);
    words.pack(row, block + 2 + 2 * HasMinimum);
    if (Bits == 4) return;
    uint32_t fifth_bits = 0;  // The fifth bit of value 4q + j moves to bit q of byte j.
    for (int q = 0; q < 8; q++) fifth_bits |= ((words.rows[0][row] >> 4 * q & 15) * 0x00204081 & 0x01010101) << q;
    words.rows[0][row] = fifth_bits;
  }
  MD_METHOD U8x32 quad(int, int q, int h) const {
    const U8x32 low = bits(words(Bits - 4 + q % 4, h), q / 4 * 4, 0, 15);
    return Bits == 4 ? low : low | bits(words(0, h), q, 4, 16);
  }
  MD_METHOD F32x8 scale(int h) const { return d[0](h); }
  MD_METHOD F32x8 minimum(int, int h) const {
    return HasMinimum ? -d[HasMinimum](h) : d[0](h) * float(1 << (Bits - 1));
  }
};

constexpr int8_t kIq4Values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

// half d; nibbles as in Q4_0, which index kIq4Values.
struct IQ4_NL {
  static constexpr int kGroups = 1, kSubBlock = 32, kBits = 8;
  Halves d;
  Words<4> words;

  void pack(int row, const uint8_t* block) { d.pack(row, block), words.pack(row, block + 2); }
  MD_METHOD I8x32 quad(int, int q, int h) const {
    return I8x32(look_up(kIq4Values, bits(words(q % 4, h), q / 4 * 4, 0, 15)));
  }
  MD_METHOD F32x8 scale(int h) const { return d(h); }
  MD_METHOD F32x8 minimum(int, int) const { return F32x8{}; }
};

// A byte of exponent; nibbles as in Q4_0, which are 4-bit floats. Each integer is twice its float, plus 12.
struct MXFP4 {
  static constexpr int kGroups = 1, kSubBlock = 32, kBits = 5;
  static constexpr int8_t kValues[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  uint8_t exponents[kStripRows];
  Words<4> words;

  void pack(int row, const uint8_t* block) { exponents[row] = block[0], words.pack(row, block + 1); }
  MD_METHOD U8x32 quad(int, int q, int h) const { return look_up(kValues, bits(words(q % 4, h), q / 4 * 4, 0, 15)); }
  MD_METHOD F32x8 scale(int h) const {  // A scale below 2^-126 is flushed to 0.
    return F32x8(max(widen_u8(exponents + 8 * h) - 1, I32x8{}) << 23);
  }
  MD_METHOD F32x8 minimum(int, int h) const { return scale(h) * 12.0f; }
};

// The i-th of each lane's four signed bytes, as a multiplier and as a float.
MD_INLINE I16x16 signed_multiplier(U8x32 four, int i) { return I16x16(broadcast_byte(four, i, 0x01000100)) >> 8; }
MD_INLINE F32x8 signed_float(U8x32 four, int i) { return to_float(I32x8(U32x8(four) << (24 - i * 8)) >> 24); }

// half d; uint16 with the top 2 bits of each group's scale; 4 bytes with their low nibbles; for each group, nibbles as
// in IQ4_NL. A 6-bit scale is stored plus 32.
struct IQ4_XS {
  static constexpr int kGroups = 8, kSubBlock = 32, kBits = 8, kPeriod = 1;
  Halves d, tops;
  Words<1> nibbles;
  Words<32> words;

  void pack(int row, const uint8_t* block) {
    d.pack(row, block), tops.pack(row, block + 2), nibbles.pack(row, block + 4), words.pack(row, block + 8);
  }
  MD_METHOD I8x32 quad(unsigned g, int q, int h) const {
    return I8x32(look_up(kIq4Values, bits(words(4 * g + q % 4, h), q / 4 * 4, 0, 15)));
  }
  MD_METHOD I16x16 multiplier(int g, int h) const {
    const U32x8 top = U32x8(widen_u16(tops.rows + 8 * h)) >> 2 * g & 3;
    return I16x16(broadcast_byte(U8x32((U32x8(nibbles(0, h)) >> 4 * g & 15) | top << 4), 0, 0x00010001)) - 32;
  }
  MD_METHOD F32x8 minimum(int, int) const { return F32x8{}; }
  MD_METHOD F32x8 scale(int h) const { return d(h); }
  MD_METHOD F32x8 minimum_scale(int) const { return F32x8{}; }
};

// A byte for each sub-block, with the scale in its low nibble and the minimum in its high one; 2 x 32 bytes, each with
// a bit pair for each of four groups; half d, dmin.
struct Q2_K {
  static constexpr int kGroups = 8, kSubBlock = 16, kBits = 2, kPeriod = 4;
  Words<4> fields;
  Words<16> words;
  Halves d, dmin;

  void pack(int row, const uint8_t* block) {
    fields.pack(row, block), words.pack(row, block + 16), d.pack(row, block + 80), dmin.pack(row, block + 82);
  }
  MD_METHOD U8x32 quad(unsigned g, int q, int h) const { return bits(words(g / 4 * 8 + q, h), g % 4 * 2, 0, 3); }
  MD_METHOD I16x16 multiplier(int sub, int h) const {
    return I16x16(broadcast_byte(fields(sub / 4, h) & 15, sub % 4, 0x00010001));
  }
  MD_METHOD F32x8 minimum(int sub, int h) const {
    return to_float(I32x8(broadcast_byte(bits(fields(sub / 4, h), 4, 0, 15), sub % 4, 1)));
  }
  MD_METHOD F32x8 scale(int h) const { return d(h); }
  MD_METHOD F32x8 minimum_scale(int h) const { return dmin(h); }
};

// 32 bytes, whose bit g is the third bit of group g; bit pairs as in Q2_K; 12 bytes with a 6-bit scale for each
// sub-block, stored plus 32; half d. The integers are stored plus 4.
// `pack` rearranges a group's eight quads into three words, so that most need one mask. Word i has quads i and i + 3 in
// bits 0-2 and 3-5. Bits 6-7 hold the low bits of quad 6 (word 0), of quad 7 (word 1), and their high bits (word 2).
struct Q3_K {
  static constexpr int kGroups = 8, kSubBlock = 16, kBits = 3, kPeriod = 1;
  Words<3> fields;
  Words<24> words;
  Halves d;

  void pack(int row, const uint8_t* block) {
    fields.pack(row, block + 96), d.pack(row, block + 108);
    for (int g = 0; g < 8; g++) {
      uint32_t quads[8];
      for (int q = 0; q < 8; q++) {
        const uint32_t low = load<uint32_t>(block + 32 + g / 4 * 32 + 4 * q) >> g % 4 * 2 & 0x03030303;
        quads[q] = low | (load<uint32_t>(block + 4 * q) >> g & 0x01010101) << 2;
      }
      const uint32_t highs = (quads[6] & 0x04040404) >> 2 | (quads[7] & 0x04040404) >> 1;
      const uint32_t tops[3] = {quads[6] & 0x03030303, quads[7] & 0x03030303, highs};
      for (int i = 0; i < 3; i++) words.rows[3 * g + i][row] = quads[i] | quads[i + 3] << 3 | tops[i] << 6;
    }
  }
  MD_METHOD U8x32 quad(unsigned g, int q, int h) const {
    if (q < 6) return bits(words(3 * g + q % 3, h), q / 3 * 3, 0, 7);
    return bits(words(3 * g + q - 6, h), 6, 0, 3) | bits(words(3 * g + 2, h), q, 2, 4);
  }
  // The scales of sub-blocks 4i to 4i + 3. Bytes 0-7 hold their low nibbles, and bytes 8-11 their top two bits.
  MD_METHOD U8x32 scales(int i, int h) const {
    return (bits(fields(i % 2, h), i / 2 * 4, 0, 15) | bits(fields(2, h), 2 * i, 4, 48)) - 32;
  }
  MD_METHOD I16x16 multiplier(int sub, int h) const { return signed_multiplier(scales(sub / 4, h), sub % 4); }
  MD_METHOD F32x8 minimum(int sub, int h) const { return signed_float(scales(sub / 4, h), sub % 4); }
  MD_METHOD F32x8 scale(int h) const { return d(h); }
  MD_METHOD F32x8 minimum_scale(int h) const { return d(h) * 4.0f; }
};

// Q4_K and Q5_K: half d, dmin; 12 bytes of 6-bit scales and minimums; [32 bytes, whose bit g is the
// fifth bit of group g]; 4 x 32 bytes, whose low nibbles are an even group and high nibbles the next.
template <int Bits> struct KNibbles {
  static constexpr int kGroups = 8, kSubBlock = 32, kBits = Bits, kPeriod = 2;
  Halves d, dmin;
  Words<3> fields;
  Words<8 * Bits> words;

  void pack(int row, const uint8_t* block) {
    d.pack(row, block), dmin.pack(row, block + 2), fields.pack(row, block + 4), words.pack(row, block + 16);
  }
  MD_METHOD U8x32 quad(unsigned g, int q, int h) const {
    const U8x32 low = bits(words(8 * (Bits - 4) + g / 2 * 8 + q, h), g % 2 * 4, 0, 15);
    return Bits == 4 ? low : low | bits(U8x32(U32x8(words(q, h)) >> (U32x8{} + g)), 0, 4, 16);
  }
  // The scales (which = 0) or minimums (1) of the four groups that include g. Groups 0-3 have a byte each. Groups 4-7
  // have a nibble in the last four bytes, and their top two bits above the six bits of groups 0-3.
  MD_METHOD U8x32 six_bits(int which, int g, int h) const {
    return g < 4 ? fields(which, h) & 63 : bits(fields(2, h), 4 * which, 0, 15) | bits(fields(which, h), 6, 4, 48);
  }
  MD_METHOD I16x16 multiplier(int g, int h) const {
    return I16x16(broadcast_byte(six_bits(0, g, h), g % 4, 0x00010001));
  }
  MD_METHOD F32x8 minimum(int g, int h) const { return to_float(I32x8(broadcast_byte(six_bits(1, g, h), g % 4, 1))); }
  MD_METHOD F32x8 scale(int h) const { return d(h); }
  MD_METHOD F32x8 minimum_scale(int h) const { return dmin(h); }
};

// 2 x 64 bytes of low nibbles; 2 x 32 bytes of high bit pairs; int8 scales[16]; half d. Integers are stored plus 32.
struct Q6_K {
  static constexpr int kGroups = 8, kSubBlock = 16, kBits = 6, kPeriod = 4;
  Words<4> scales;
  Words<48> words;
  Halves d;

  void pack(int row, const uint8_t* block) {
    words.pack(row, block), scales.pack(row, block + 192), d.pack(row, block + 208);
  }
  MD_METHOD U8x32 quad(unsigned g, int q, int h) const {
    const U8x32 low = bits(words(g / 4 * 16 + g % 2 * 8 + q, h), g % 4 / 2 * 4, 0, 15);
    return low | bits(words(32 + g / 4 * 8 + q, h), g % 4 * 2, 4, 0x30);
  }
  MD_METHOD I16x16 multiplier(int sub, int h) const { return signed_multiplier(scales(sub / 4, h), sub % 4); }
  MD_METHOD F32x8 minimum(int sub, int h) const { return signed_float(scales(sub / 4, h), sub % 4); }
  MD_METHOD F32x8 scale(int h) const { return d(h); }
  MD_METHOD F32x8 minimum_scale(int h) const { return d(h) * 32.0f; }
};

}  // namespace
}  // namespace md
