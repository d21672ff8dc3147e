// GGUF's quantized types. Each is unpacked here and nowhere else.
//
// A struct holds one block of sixteen rows, in the file's bytes but with a 32-bit lane for each row. It gives, for
// half `h` of the rows:
//   quad(g, q, h)     the integers of columns 4q to 4q + 3 of its g-th group of 32
//   scale(h)          and, where a block has several groups, multiplier(span, h) in both words of a lane
//   minimum(span, h)  and, where a block has several groups, minimum_scale(h)
// so that weight = scale * multiplier * integer - minimum_scale * minimum, for each span of kSubBlock columns.
// Groups that are kPeriod apart unpack alike. Integers of 8 bits are signed, and have no minimum.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

// Two bytes of each row.
struct Halves {
  uint16_t rows[kStripRows];
  void take(int row, const uint8_t* from) { rows[row] = load<uint16_t>(from); }
  MD_METHOD F32x8 operator()(int h) const { return load_halves(rows + 8 * h); }
};

// 4 * Count bytes of each row.
template <int Count> struct Words {
  uint32_t rows[Count][kStripRows];
  void take(int row, const uint8_t* from) {
    MD_UNROLL for (int i = 0; i < Count; i++) rows[i][row] = load<uint32_t>(from + 4 * i);
  }
  MD_METHOD U8x32 operator()(int i, int h) const { return load<U8x32>(rows[i] + 8 * h); }
};

// half d; int8 q[32]
struct Q8_0 {
  static constexpr int kGroups = 1, kSubBlock = 32, kBits = 8;
  Halves d;
  Words<8> integers;

  void take(int row, const uint8_t* block) { d.take(row, block), integers.take(row, block + 2); }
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

  void take(int row, const uint8_t* block) {
    for (int i = 0; i <= HasMinimum; i++) d[i].take(row, block + 2 * i);
    words.take(row, block + 2 + 2 * HasMinimum);
    if (Bits == 4) return;
    uint32_t fifths = 0;  // Value 4q + j's moves to bit q of byte j.
    for (int q = 0; q < 8; q++) fifths |= ((words.rows[0][row] >> 4 * q & 15) * 0x00204081 & 0x01010101) << q;
    words.rows[0][row] = fifths;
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

// half d; nibbles as in Q4_0, which are places in kIq4Values.
struct IQ4_NL {
  static constexpr int kGroups = 1, kSubBlock = 32, kBits = 8;
  Halves d;
  Words<4> words;

  void take(int row, const uint8_t* block) { d.take(row, block), words.take(row, block + 2); }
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

  void take(int row, const uint8_t* block) { exponents[row] = block[0], words.take(row, block + 1); }
  MD_METHOD U8x32 quad(int, int q, int h) const { return look_up(kValues, bits(words(q % 4, h), q / 4 * 4, 0, 15)); }
  MD_METHOD F32x8 scale(int h) const {  // Below 2^-126 it is 0.
    return F32x8(max(widen_bytes(exponents + 8 * h) - 1, I32x8{}) << 23);
  }
  MD_METHOD F32x8 minimum(int, int h) const { return scale(h) * 12.0f; }
};

// Of each lane's four signed bytes, the i-th: as a multiplier, and as a float.
MD_INLINE I16x16 signed_multiplier(U8x32 four, int i) { return I16x16(broadcast_byte(four, i, 0x01000100)) >> 8; }
MD_INLINE F32x8 signed_float(U8x32 four, int i) { return to_float(I32x8(U32x8(four) << (24 - i * 8)) >> 24); }

// half d; 16 bits, the top two of each group's scale; 4 bytes, their nibbles; for each group, nibbles as in IQ4_NL.
// A scale is its six bits less 32.
struct IQ4_XS {
  static constexpr int kGroups = 8, kSubBlock = 32, kBits = 8, kPeriod = 1;
  Halves d, tops;
  Words<1> nibbles;
  Words<32> words;

  void take(int row, const uint8_t* block) {
    d.take(row, block), tops.take(row, block + 2), nibbles.take(row, block + 4), words.take(row, block + 8);
  }
  MD_METHOD I8x32 quad(unsigned g, int q, int h) const {
    return I8x32(look_up(kIq4Values, bits(words(4 * g + q % 4, h), q / 4 * 4, 0, 15)));
  }
  MD_METHOD I16x16 multiplier(int g, int h) const {
    const U32x8 top = U32x8(widen_words(tops.rows + 8 * h)) >> 2 * g & 3;
    return I16x16(broadcast_byte(U8x32((U32x8(nibbles(0, h)) >> 4 * g & 15) | top << 4), 0, 0x00010001)) - 32;
  }
  MD_METHOD F32x8 minimum(int, int) const { return F32x8{}; }
  MD_METHOD F32x8 scale(int h) const { return d(h); }
  MD_METHOD F32x8 minimum_scale(int) const { return F32x8{}; }
};

// For each 16 values a byte, whose low nibble is the scale and high nibble the minimum; two halves of 128 values, as
// 32 bytes with a bit pair for each group; half d, dmin.
struct Q2_K {
  static constexpr int kGroups = 8, kSubBlock = 16, kBits = 2, kPeriod = 4;
  Words<4> fields;
  Words<16> words;
  Halves d, dmin;

  void take(int row, const uint8_t* block) {
    fields.take(row, block), words.take(row, block + 16), d.take(row, block + 80), dmin.take(row, block + 82);
  }
  MD_METHOD U8x32 quad(unsigned g, int q, int h) const { return bits(words(g / 4 * 8 + q, h), g % 4 * 2, 0, 3); }
  MD_METHOD I16x16 multiplier(int sub_block, int h) const {
    return I16x16(broadcast_byte(fields(sub_block / 4, h) & 15, sub_block % 4, 0x00010001));
  }
  MD_METHOD F32x8 minimum(int sub_block, int h) const {
    return to_float(I32x8(broadcast_byte(bits(fields(sub_block / 4, h), 4, 0, 15), sub_block % 4, 1)));
  }
  MD_METHOD F32x8 scale(int h) const { return d(h); }
  MD_METHOD F32x8 minimum_scale(int h) const { return dmin(h); }
};

// 32 bytes, whose bit g is the third bit of group g; bit pairs as in Q2_K; 12 bytes of 6-bit scales, each plus 32, for
// each 16 values; half d. Each integer is its weight's plus 4.
//
// Here a group's eight quads are regrouped into three words, so that most take one mask: word i has quads i and i + 3
// in bits 0-2 and 3-5. Bits 6-7 of the first two words are the low bits of quads 6 and 7, and those of the third their
// high.
struct Q3_K {
  static constexpr int kGroups = 8, kSubBlock = 16, kBits = 3, kPeriod = 1;
  Words<3> fields;
  Words<24> words;
  Halves d;

  void take(int row, const uint8_t* block) {
    fields.take(row, block + 96), d.take(row, block + 108);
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
  // Of spans 4i to 4i + 3. The first eight bytes hold nibbles, and the last four a bit pair for each.
  MD_METHOD U8x32 scales(int i, int h) const {
    return (bits(fields(i % 2, h), i / 2 * 4, 0, 15) | bits(fields(2, h), 2 * i, 4, 48)) - 32;
  }
  MD_METHOD I16x16 multiplier(int sub_block, int h) const { return signed_multiplier(scales(sub_block / 4, h), sub_block % 4); }
  MD_METHOD F32x8 minimum(int sub_block, int h) const { return signed_float(scales(sub_block / 4, h), sub_block % 4); }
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

  void take(int row, const uint8_t* block) {
    d.take(row, block), dmin.take(row, block + 2), fields.take(row, block + 4), words.take(row, block + 16);
  }
  MD_METHOD U8x32 quad(unsigned g, int q, int h) const {
    const U8x32 low = bits(words(8 * (Bits - 4) + g / 2 * 8 + q, h), g % 2 * 4, 0, 15);
    return Bits == 4 ? low : low | bits(U8x32(U32x8(words(q, h)) >> (U32x8{} + g)), 0, 4, 16);
  }
  // Of four groups: their scales (0) or minimums (1). Groups 0-3 keep six bits in a byte each. Groups 4-7 keep a
  // nibble in the last four bytes, and two bits on top of the others' bytes.
  MD_METHOD U8x32 six_bits(int which, int g, int h) const {
    return g < 4 ? fields(which, h) & 63 : bits(fields(2, h), 4 * which, 0, 15) | bits(fields(which, h), 6, 4, 48);
  }
  MD_METHOD I16x16 multiplier(int g, int h) const { return I16x16(broadcast_byte(six_bits(0, g, h), g % 4, 0x00010001)); }
  MD_METHOD F32x8 minimum(int g, int h) const { return to_float(I32x8(broadcast_byte(six_bits(1, g, h), g % 4, 1))); }
  MD_METHOD F32x8 scale(int h) const { return d(h); }
  MD_METHOD F32x8 minimum_scale(int h) const { return dmin(h); }
};

// Two halves of 128 values: 2 x 64 bytes of nibbles; 2 x 32 bytes of bit pairs; int8 scales[16]; half d.
// Each integer is its weight's plus 32.
struct Q6_K {
  static constexpr int kGroups = 8, kSubBlock = 16, kBits = 6, kPeriod = 4;
  Words<4> scales;
  Words<48> words;
  Halves d;

  void take(int row, const uint8_t* block) {
    words.take(row, block), scales.take(row, block + 192), d.take(row, block + 208);
  }
  MD_METHOD U8x32 quad(unsigned g, int q, int h) const {
    const U8x32 low = bits(words(g / 4 * 16 + g % 2 * 8 + q, h), g % 4 / 2 * 4, 0, 15);
    return low | bits(words(32 + g / 4 * 8 + q, h), g % 4 * 2, 4, 0x30);
  }
  MD_METHOD I16x16 multiplier(int sub_block, int h) const { return signed_multiplier(scales(sub_block / 4, h), sub_block % 4); }
  MD_METHOD F32x8 minimum(int sub_block, int h) const { return signed_float(scales(sub_block / 4, h), sub_block % 4); }
  MD_METHOD F32x8 scale(int h) const { return d(h); }
  MD_METHOD F32x8 minimum_scale(int h) const { return d(h) * 32.0f; }
};

}  // namespace
}  // namespace md
