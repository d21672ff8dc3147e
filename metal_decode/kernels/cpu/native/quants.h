// GGUF's quantized types, except those of codebooks.h. Each is unpacked here and nowhere else.
//
// Each struct holds one block of each of a strip's 16 rows, in the order in which a product reads it. It is as large
// as those blocks are in the file. `pack` copies in one row's block. The other methods read part h of the rows:
//   quad(g, q, h)    the integers of columns 4q to 4q + 3 of group g, where a group is 32 columns
//   scale(h)         with several groups also multipliers(sub, h), which has sub-block `sub`'s in byte sub % 4
//   minimum(sub, h)  with several groups also minimum_scale(h)
// In sub-block `sub`, of kSubBlock columns, weight = scale * multiplier * integer - minimum_scale * minimum.
// 8-bit integers are signed, and have no minimum.
#pragma once

#include "quads.h"

namespace md {
namespace {

// Four of the file's bytes, shifted right. The bits above a field are left for the caller to mask.
MD_INLINE uint32_t four_bytes(const uint8_t* bytes, int q, int shift) { return load<uint32_t>(bytes + 4 * q) >> shift; }
// Quad q of 16 bytes whose low nibbles are values 0-15 and whose high nibbles are values 16-31.
MD_INLINE uint32_t nibble_quad(const uint8_t* bytes, int q) { return four_bytes(bytes, q % 4, q / 4 * 4); }
// Moves bit i of a nibble to the bottom of byte i.
MD_INLINE uint32_t spread_bits(uint32_t nibble) { return nibble * 0x00204081 & 0x01010101; }
// In each byte, the lowest `count` bits of `low`, and above them those of `high`.
MD_INLINE uint32_t join(uint32_t low, int count, uint32_t high) {
  const uint32_t mask = ((1u << count) - 1) * 0x01010101;
  return (low & mask) | (high << count & ~mask);
}

// half d; int8 q[32]
struct Q8_0 {
  static constexpr int kGroups = 1, kSubBlock = 32, kBits = 8;
  Halves d;
  Words<8> integers;

  void pack(int row, const uint8_t* block) { d.pack(row, block), integers.pack(row, block + 2); }
  MD_METHOD U8xN quad(int, int q, int h) const { return integers(q, h); }
  MD_METHOD F32xN scale(int h) const { return d(h); }
  MD_METHOD F32xN minimum(int, int) const { return F32xN{}; }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: half d; [half min]; [uint32 fifth bits]; 16 bytes of nibbles. Without a minimum, the
// integers are centred.
template <int Bits, bool HasMinimum> struct Nibbles {
  static constexpr int kGroups = 1, kSubBlock = 32, kBits = Bits;
  Halves d[1 + HasMinimum];
  Quads<Bits> quads;

  void pack(int row, const uint8_t* block) {
    for (int i = 0; i <= HasMinimum; i++) d[i].pack(row, block + 2 * i);
    const uint8_t* fifth_bits = block + 2 + 2 * HasMinimum;
    quads.pack(row, [=](int q) {
      if (Bits == 4) return nibble_quad(fifth_bits, q);
      return join(nibble_quad(fifth_bits + 4, q), 4, spread_bits(load<uint32_t>(fifth_bits) >> 4 * q & 15));
    });
  }
  MD_METHOD U8xN quad(int, int q, int h) const { return quads(q, h); }
  MD_METHOD F32xN scale(int h) const { return d[0](h); }
  MD_METHOD F32xN minimum(int, int h) const {
    return HasMinimum ? -d[HasMinimum](h) : d[0](h) * float(1 << (Bits - 1));
  }
};

constexpr Table kIq4Values({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113});

// half d; 16 bytes of nibbles, which index kIq4Values.
struct IQ4_NL {
  static constexpr int kGroups = 1, kSubBlock = 32, kBits = 8;
  Halves d;
  Quads<4> quads;

  void pack(int row, const uint8_t* block) {
    d.pack(row, block), quads.pack(row, [=](int q) { return nibble_quad(block + 2, q); });
  }
  MD_METHOD U8xN quad(int, int q, int h) const { return kIq4Values(quads(q, h)); }
  MD_METHOD F32xN scale(int h) const { return d(h); }
  MD_METHOD F32xN minimum(int, int) const { return F32xN{}; }
};

// A byte of exponent; 16 bytes of nibbles, which are 4-bit floats. Each integer is twice its float, plus 12.
struct MXFP4 {
  static constexpr int kGroups = 1, kSubBlock = 32, kBits = 5;
  static constexpr Table kValues{{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}};
  uint8_t exponents[kStripRows];
  Quads<4> quads;

  void pack(int row, const uint8_t* block) {
    exponents[row] = block[0], quads.pack(row, [=](int q) { return nibble_quad(block + 1, q); });
  }
  MD_METHOD U8xN quad(int, int q, int h) const { return kValues(quads(q, h)); }
  MD_METHOD F32xN scale(int h) const {  // A scale below 2^-126 is flushed to 0.
    return F32xN(max(widen_u8(exponents + kLanes * h) - 1, I32xN{}) << 23);
  }
  MD_METHOD F32xN minimum(int, int h) const { return scale(h) * 12.0f; }
};

// half d; uint16 with the top 2 bits of each group's scale; 4 bytes with their low nibbles; for each group, nibbles as
// in IQ4_NL. A 6-bit scale is stored plus 32.
// `pack` moves the low bits of groups i and i + 4 to byte i of `nibbles`, and their top bits to one nibble of `tops`.
struct IQ4_XS {
  static constexpr int kGroups = 8, kSubBlock = 32, kBits = 8;
  Halves d, tops;
  Words<1> nibbles;
  Quads<4> quads[8];

  void pack(int row, const uint8_t* block) {
    uint32_t top = 0, low = 0;
    MD_UNROLL for (int g = 0; g < 8; g++) {
      top |= (load<uint16_t>(block + 2) >> 2 * g & 3) << (g % 2 * 8 + g % 4 / 2 * 4 + g / 4 * 2);
      low |= (load<uint32_t>(block + 4) >> 4 * g & 15) << (g % 4 * 8 + g / 4 * 4);
    }
    d.pack(row, block), tops.rows[row] = top, nibbles.rows[0][row] = low;
    for (int g = 0; g < 8; g++) quads[g].pack(row, [=](int q) { return nibble_quad(block + 8 + 16 * g, q); });
  }
  MD_METHOD U8xN quad(int g, int q, int h) const { return kIq4Values(quads[g](q, h)); }
  MD_METHOD U8xN multipliers(int g, int h) const {
    const U32xN top = U32xN(widen_u16(tops.rows + kLanes * h));
    return (bits(nibbles(0, h), g / 4 * 4, 0, 15) | bits(U8xN(top | top << 12), g / 4 * 2, 4, 48)) - 32;
  }
  MD_METHOD F32xN minimum(int, int) const { return F32xN{}; }
  MD_METHOD F32xN scale(int h) const { return d(h); }
  MD_METHOD F32xN minimum_scale(int) const { return F32xN{}; }
};

// A byte for each sub-block, with the scale in its low nibble and the minimum in its high one; 2 x 32 bytes, each with
// a bit pair for each of four groups; half d, dmin.
struct Q2_K {
  static constexpr int kGroups = 8, kSubBlock = 16, kBits = 2;
  Halves d, dmin;
  Words<4> fields;
  Quads<2> quads[8];

  void pack(int row, const uint8_t* block) {
    fields.pack(row, block), d.pack(row, block + 80), dmin.pack(row, block + 82);
    for (int g = 0; g < 8; g++)
      quads[g].pack(row, [=](int q) { return four_bytes(block + 16 + g / 4 * 32, q, g % 4 * 2); });
  }
  MD_METHOD U8xN quad(int g, int q, int h) const { return quads[g](q, h); }
  MD_METHOD U8xN multipliers(int sub, int h) const { return fields(sub / 4, h) & 15; }
  MD_METHOD F32xN minimum(int sub, int h) const { return byte_to_float(bits(fields(sub / 4, h), 4, 0, 15), sub % 4); }
  MD_METHOD F32xN scale(int h) const { return d(h); }
  MD_METHOD F32xN minimum_scale(int h) const { return dmin(h); }
};

// 32 bytes, whose bit g is the third bit of group g; bit pairs as in Q2_K; 12 bytes with a 6-bit scale for each
// sub-block, stored plus 32; half d. The integers are stored plus 4.
struct Q3_K {
  static constexpr int kGroups = 8, kSubBlock = 16, kBits = 3;
  Halves d;
  Words<3> fields;
  Quads<3> quads[8];

  void pack(int row, const uint8_t* block) {
    fields.pack(row, block + 96), d.pack(row, block + 108);
    for (int g = 0; g < 8; g++) {
      quads[g].pack(row, [=](int q) {
        return join(four_bytes(block + 32 + g / 4 * 32, q, g % 4 * 2), 2, four_bytes(block, q, g));
      });
    }
  }
  MD_METHOD U8xN quad(int g, int q, int h) const { return quads[g](q, h); }
  // Bytes 0-7 hold the scales' low nibbles, and bytes 8-11 their top two bits.
  MD_METHOD U8xN multipliers(int sub, int h) const {
    const int i = sub / 4;
    return (bits(fields(i % 2, h), i / 2 * 4, 0, 15) | bits(fields(2, h), 2 * i, 4, 48)) - 32;
  }
  MD_METHOD F32xN minimum(int sub, int h) const { return byte_to_float(multipliers(sub, h), sub % 4); }
  MD_METHOD F32xN scale(int h) const { return d(h); }
  MD_METHOD F32xN minimum_scale(int h) const { return d(h) * 4.0f; }
};

// Q4_K and Q5_K: half d, dmin; 12 bytes of 6-bit scales and minimums; [32 bytes, whose bit g is the
// fifth bit of group g]; 4 x 32 bytes, whose low nibbles are an even group and high nibbles the next.
template <int Bits> struct KNibbles {
  static constexpr int kGroups = 8, kSubBlock = 32, kBits = Bits;
  Halves d, dmin;
  Words<3> fields;
  Quads<Bits> quads[8];

  void pack(int row, const uint8_t* block) {
    d.pack(row, block), dmin.pack(row, block + 2), fields.pack(row, block + 4);
    for (int g = 0; g < 8; g++) {
      quads[g].pack(row, [=](int q) {
        const uint32_t low = four_bytes(block + 16 + 32 * (Bits - 4 + g / 2), q, g % 2 * 4);
        return Bits == 4 ? low : join(low, 4, four_bytes(block + 16, q, g));
      });
    }
  }
  MD_METHOD U8xN quad(int g, int q, int h) const { return quads[g](q, h); }
  // The scales (which = 0) or minimums (1) of the four groups that include g. Groups 0-3 have a byte each. Groups 4-7
  // have a nibble in the last four bytes, and their top two bits above the six bits of groups 0-3.
  MD_METHOD U8xN six_bits(int which, int g, int h) const {
    return g < 4 ? fields(which, h) & 63 : bits(fields(2, h), 4 * which, 0, 15) | bits(fields(which, h), 6, 4, 48);
  }
  MD_METHOD U8xN multipliers(int g, int h) const { return six_bits(0, g, h); }
  MD_METHOD F32xN minimum(int g, int h) const { return byte_to_float(six_bits(1, g, h), g % 4); }
  MD_METHOD F32xN scale(int h) const { return d(h); }
  MD_METHOD F32xN minimum_scale(int h) const { return dmin(h); }
};

// 2 x 64 bytes of low nibbles; 2 x 32 bytes of high bit pairs; int8 scales[16]; half d. Integers are stored plus 32.
struct Q6_K {
  static constexpr int kGroups = 8, kSubBlock = 16, kBits = 6;
  Halves d;
  Words<4> scales;
  Quads<6> quads[8];

  void pack(int row, const uint8_t* block) {
    scales.pack(row, block + 192), d.pack(row, block + 208);
    for (int g = 0; g < 8; g++) {
      quads[g].pack(row, [=](int q) {
        const uint32_t low = four_bytes(block + g / 4 * 64 + g % 2 * 32, q, g % 4 / 2 * 4);
        return join(low, 4, four_bytes(block + 128 + g / 4 * 32, q, g % 4 * 2));
      });
    }
  }
  MD_METHOD U8xN quad(int g, int q, int h) const { return quads[g](q, h); }
  MD_METHOD U8xN multipliers(int sub, int h) const { return scales(sub / 4, h); }
  MD_METHOD F32xN minimum(int sub, int h) const { return byte_to_float(multipliers(sub, h), sub % 4); }
  MD_METHOD F32xN scale(int h) const { return d(h); }
  MD_METHOD F32xN minimum_scale(int h) const { return d(h) * 32.0f; }
};

}  // namespace
}  // namespace md
