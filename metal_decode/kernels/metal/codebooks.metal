// The MdBlocks of the IQ1, IQ2 and IQ3 types, whose weights are entries of a codebook.
// Each part takes a group of 32 weights, and each chunk is one entry, or two in the IQ3 types.

// source.py defines this for each type that a kernel reads, with `static ulong entry(uint index)`.
template <int TYPE>
struct MdCodebook;

// Four bytes at any even address.
inline uint md_word(const device uchar* p) {
  return as_type<uint>(ushort2(*(const device ushort*)p, *(const device ushort*)(p + 2)));
}

// Seven sign bits, and above them their parity, which is the eighth.
inline uint md_with_parity(uint bits) {
  return (bits & 127) | (metal::popcount(bits & 127) << 7);
}

// Negates value i if bit `first` + i of `signs` is set.
inline float4 md_signed(float4 v, uint signs, uint first) {
  return float4(
      (signs & (1u << first)) != 0 ? -v.x : v.x,
      (signs & (2u << first)) != 0 ? -v.y : v.y,
      (signs & (4u << first)) != 0 ? -v.z : v.z,
      (signs & (8u << first)) != 0 ? -v.w : v.w);
}

// An entry has a magnitude in each byte, and weight = +-d * (2 * scale + 1) * magnitude / a power of two.
// After half d, a block has:
//   16  IQ2_XXS  for each group, four indexes, and a word with 4 x 7 signs and the scale
//   17  IQ2_XS   for each entry, 16 bits with the index below 7 signs; a nibble of scale for each 16 weights
//   22  IQ2_S    32 low bytes of indexes; 32 bytes of signs; the indexes' top two bits; scales as in IQ2_XS
//   18  IQ3_XXS  64 indexes; for each group, a word as in IQ2_XXS
//   21  IQ3_S    64 low bytes of indexes; their ninth bits; 32 bytes of signs; a nibble of scale for each group
template <int TYPE>
struct MdBlock<TYPE, MD_SIGNED_ENTRIES> {
  enum { VALUES = 256, LANES = 8, CHUNKS = 4 };
  enum { BYTES = TYPE == 16 ? 66 : TYPE == 17 ? 74 : TYPE == 22 ? 82 : TYPE == 18 ? 98 : 110 };

  static uint start(uint part, uint r) {
    return 32 * part + 8 * r;
  }

  static MdWeights weights(const device uchar* block, uint part, uint r, bool subnormal) {
    const uint chunk = 4 * part + r;
    uint index = 0;
    uint next_index = 0;
    uint signs = 0;
    uint scale = 0;
    if (TYPE == 16 || TYPE == 18) {
      const uint word = md_word(block + (TYPE == 16 ? 6 + 8 * part : 66 + 4 * part));
      index = block[2 + 8 * part + (TYPE == 16 ? r : 2 * r)];
      next_index = TYPE == 16 ? 0u : uint(block[3 + 2 * chunk]);
      signs = md_with_parity(word >> (7 * r));
      scale = word >> 28;
    } else if (TYPE == 17) {
      const uint both = *(const device ushort*)(block + 2 + 2 * chunk);
      index = both & 511;
      signs = md_with_parity(both >> 9);
      scale = (uint(block[66 + part]) >> (r / 2 * 4)) & 15;
    } else if (TYPE == 22) {
      index = uint(block[2 + chunk]) | ((uint(block[66 + part]) << (8 - 2 * r)) & 0x300);
      signs = block[34 + chunk];
      scale = (uint(block[74 + part]) >> (r / 2 * 4)) & 15;
    } else {
      const uint ninths = block[66 + part];
      index = uint(block[2 + 2 * chunk]) | ((ninths & (1u << (2 * r))) != 0 ? 256u : 0u);
      next_index = uint(block[3 + 2 * chunk]) | ((ninths & (2u << (2 * r))) != 0 ? 256u : 0u);
      signs = block[74 + chunk];
      scale = (uint(block[106 + part / 2]) >> (part % 2 * 4)) & 15;
    }
    uint2 bytes = as_type<uint2>(MdCodebook<TYPE>::entry(index));
    if (TYPE == 18 || TYPE == 21) {
      bytes.y = uint(MdCodebook<TYPE>::entry(next_index));
    }
    const float d = md_half(block, subnormal) * (TYPE == 21 ? 2.0f : TYPE == 18 ? 0.5f : 0.25f);
    const float factor = md_scale(d, scale, -0.5f, subnormal) * md_unit(0, subnormal);
    return MdWeights{
        md_signed(md_fields(bytes.x, 8, 0, subnormal) * factor, signs, 0),
        md_signed(md_fields(bytes.y, 8, 0, subnormal) * factor, signs, 4)};
  }
};

// An entry has each value plus 1 in a nibble: the first four in the low nibbles of its bytes, and the rest in the high
// ones. weight = d * (2 * scale + 1) * (value + delta), where delta is 1/8, or -1/8 if its bit is set.
//   19  IQ1_S  half d; 32 low bytes of indexes; for each group, 16 bits: 4 x 3 high bits, the scale, the delta's bit
//   29  IQ1_M  32 low bytes of indexes; for each entry, a nibble with 3 high bits and the delta's bit; 4 x 16 bits,
//              each with four 3-bit scales, for 16 weights each, below a nibble of half d
template <int TYPE>
struct MdBlock<TYPE, MD_TERNARY_ENTRIES> {
  enum { VALUES = 256, BYTES = TYPE == 19 ? 50 : 56, LANES = 8, CHUNKS = 4 };

  static uint start(uint part, uint r) {
    return 32 * part + 8 * r;
  }

  static MdWeights weights(const device uchar* block, uint part, uint r, bool subnormal) {
    const uint fields = *(const device ushort*)(block + (TYPE == 19 ? 34 : 32) + 2 * part);
    const uint high = ((fields << 8) >> ((TYPE == 19 ? 3 : 4) * r)) & 0x700;
    const uint entry = uint(MdCodebook<TYPE>::entry(uint(block[(TYPE == 19 ? 2 : 0) + 4 * part + r]) | high));
    float d = 0.0f;
    uint scale = 0;
    if (TYPE == 19) {
      d = md_half(block, subnormal);
      scale = (fields >> 12) & 7;
    } else {
      const uint2 words = md_aligned_bytes(block + 48) & 0xf000f000u;
      const uint nibbles = (words.x >> 12) | (words.y >> 4);
      d = md_widen(ushort(nibbles | (nibbles >> 12)), subnormal);
      scale = (uint(*(const device ushort*)(block + 48 + part / 2 * 2)) >> (part % 2 * 6 + r / 2 * 3)) & 7;
    }
    const float factor = md_scale(2.0f * d, scale, -0.5f, subnormal);
    const float offset = factor * ((fields & (TYPE == 19 ? 0x8000u : 8u << (4 * r))) != 0 ? -1.125f : -0.875f);
    return MdWeights{
        metal::fma(md_fields(entry, 2, 0, subnormal), float4(factor * md_unit(0, subnormal)), float4(offset)),
        metal::fma(md_fields(entry, 2, 4, subnormal), float4(factor * md_unit(4, subnormal)), float4(offset))};
  }
};
