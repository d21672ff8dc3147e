// Unpacks GGUF's quantized block types. Only this file and codebooks.metal know their layouts.
//
// LANES lanes share a block of VALUES weights. Each lane (its `part`) owns CHUNKS chunks of eight neighbouring weights.
// `start` says where in the block chunk r begins, and `weights` dequantizes it. halves.metal explains `subnormal`.
// Types are told apart by ggml's ids, because MLX passes only numbers and dtypes as template values.

// A chunk's eight weights: the first four, and the last four.
struct MdWeights {
  float4 first;
  float4 second;
};

// offset + scale * a bit field from each of eight bytes. `scale` must include md_unit(shift, subnormal).
inline MdWeights md_affine(float offset, float scale, uint2 bytes, uint bits, uint shift, bool subnormal) {
  return MdWeights{
      metal::fma(md_fields(bytes.x, bits, shift, subnormal), float4(scale), float4(offset)),
      metal::fma(md_fields(bytes.y, bits, shift, subnormal), float4(scale), float4(offset))};
}

// The same, added to `base`. For an integer that is stored in two places, a second fma is cheaper than joining its bits.
inline MdWeights md_add_fields(
    const thread MdWeights& base, float scale, uint2 bytes, uint bits, uint shift, bool subnormal) {
  return MdWeights{
      metal::fma(md_fields(bytes.x, bits, shift, subnormal), float4(scale), base.first),
      metal::fma(md_fields(bytes.y, bits, shift, subnormal), float4(scale), base.second)};
}

// d * (integer - centre), for an integer below 1024. It is exact for every scale of the types below.
inline float md_scale(float d, uint integer, float centre, bool subnormal) {
  return metal::fma(md_integers(integer, subnormal).x, d * md_unit(0, subnormal), d * -centre);
}

inline float md_half(const device uchar* p, bool subnormal) {
  return md_widen(*(const device ushort*)p, subnormal);
}

// Eight bytes at an address that is a multiple of 8.
inline uint2 md_aligned_bytes(const device uchar* p) {
  return *(const device uint2*)p;
}

// Eight bytes at any even address.
inline uint2 md_bytes(const device uchar* p) {
  return as_type<uint2>(ushort4(*(const device packed_ushort4*)p));
}

// The IQ4 types map a nibble n through a table: -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113.
// This polynomial is within 0.44 of every entry, so rounding it gives the entry, with no load from a table.
// Adding 1.5 * 2^23 does that rounding, and the last fma takes the constant off again, exactly.
inline float4 md_iq4_values(float scale, uint word, uint shift, bool subnormal) {
  const float4 n = md_fields(word, 4, shift, subnormal);
  const float unit = md_unit(shift, subnormal);
  const float rounder = 12582912.0f;
  float4 value = metal::fma(n, float4(0.00144802f * unit * unit * unit * unit), float4(0.0362732f * unit * unit * unit));
  value = metal::fma(n, value, float4(-1.438564f * unit * unit));
  value = metal::fma(n, value, float4(24.5006f * unit));
  value = metal::fma(n, value, float4(rounder - 127.0f));
  return metal::fma(value, float4(scale), float4(scale * -rounder));
}

inline MdWeights md_iq4(float scale, uint2 bytes, uint shift, bool subnormal) {
  return MdWeights{md_iq4_values(scale, bytes.x, shift, subnormal), md_iq4_values(scale, bytes.y, shift, subnormal)};
}

// A family is a set of types that share one specialization of MdBlock, whose comment names them.
enum { MD_OTHER_FAMILY, MD_SMALL_BLOCKS, MD_SIGNED_ENTRIES, MD_TERNARY_ENTRIES, MD_FLOATS };
template <int TYPE>
struct MdFamily {
  enum {
    OF = (TYPE == 2 || TYPE == 3 || TYPE == 6 || TYPE == 7 || TYPE == 20)         ? int(MD_SMALL_BLOCKS)
        : (TYPE == 16 || TYPE == 17 || TYPE == 18 || TYPE == 21 || TYPE == 22) ? int(MD_SIGNED_ENTRIES)
        : (TYPE == 19 || TYPE == 29)                                           ? int(MD_TERNARY_ENTRIES)
        : (TYPE == 0 || TYPE == 1)                                             ? int(MD_FLOATS)
                                                                               : int(MD_OTHER_FAMILY)
  };
};

// Q4_K and Q5_K: half d, dmin; 12 bytes of 6-bit scales and minimums for eight groups of 32;
// [32 bytes, whose bit g is the fifth bit of group g]; 4 x 32 bytes, whose low nibbles are an even
// group and high nibbles the next. Parts 0-3 take groups 0, 1, 4 and 5, and parts 4-7 the others.
// These two types share the primary template, because Metal has no derived classes.
template <int TYPE, int FAMILY = MdFamily<TYPE>::OF>
struct MdBlock {
  static_assert(TYPE == 12 || TYPE == 13, "no such block type");
  enum { BITS = TYPE == 12 ? 4 : 5, VALUES = 256, BYTES = 16 + 32 * BITS, LANES = 8, CHUNKS = 4 };

  static uint group(uint part, uint r) {
    return part / 4 * 2 + r % 2 + r / 2 * 4;
  }

  static uint start(uint part, uint r) {
    return 32 * group(part, r) + part % 4 * 8;
  }

  static MdWeights weights(const device uchar* block, uint part, uint r, bool subnormal) {
    // Groups 0-3 keep six bits in a byte each. Groups 4-7 keep a nibble in the last four bytes, and two bits on top of
    // the others' bytes. Each word below has two groups' scales in its low half, and their minimums in its high half.
    const device ushort* fields = (const device ushort*)(block + 4) + part / 4;
    const uint early = as_type<uint>(ushort2(fields[0], fields[2]));
    const uint late = as_type<uint>(ushort2(fields[4], ushort(fields[4] >> 4)));
    const uint packed = r < 2 ? early : (late & 0x0f0f0f0fu) | ((early >> 2) & 0x30303030u);
    const float2 scale_and_minimum = md_integers((packed >> (r % 2 * 8)) & 0x003f003fu, subnormal);

    const uint column = part % 4 * 8;
    const uint shift = r % 2 * 4;
    const float unit = md_unit(0, subnormal);
    const float scale = md_half(block, subnormal) * (unit * md_unit(shift, subnormal)) * scale_and_minimum.x;
    const float minimum = md_half(block + 2, subnormal) * -unit * scale_and_minimum.y;
    const uint2 nibbles = md_aligned_bytes(block + (BYTES - 128) + part / 4 * 32 + r / 2 * 64 + column);
    if (BITS == 4) {
      return md_affine(minimum, scale, nibbles, 4, shift, subnormal);
    }
    const MdWeights low = md_affine(minimum, scale, nibbles, 4, shift, subnormal);
    const uint2 fifths = md_aligned_bytes(block + 16 + column) >> (part / 4 * 2);
    const uint bit = group(0, r);
    return md_add_fields(low, scale * (md_unit(bit, false) * float(16u << shift)), fifths, 1, bit, subnormal);
  }
};

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: half d; [half minimum]; [32 fifth bits]; 16 bytes whose low nibbles are weights
// 0-15 and high nibbles 16-31. Without a minimum, the integers are centred.
template <int TYPE>
struct MdBlock<TYPE, MD_SMALL_BLOCKS> {
  enum { MINIMUM = (TYPE == 3 || TYPE == 7) ? 1 : 0, FIFTH = (TYPE == 6 || TYPE == 7) ? 1 : 0 };
  enum { VALUES = 32, BYTES = 18 + 2 * MINIMUM + 4 * FIFTH, LANES = 2, CHUNKS = 2 };

  static uint start(uint part, uint r) {
    return 16 * r + 8 * part;
  }

  static MdWeights weights(const device uchar* block, uint part, uint r, bool subnormal) {
    const float d = md_half(block, subnormal);
    const uint2 nibbles = md_bytes(block + (BYTES - 16) + 8 * part);
    if (TYPE == 20) {
      return md_iq4(d, nibbles, 4 * r, subnormal);
    }
    const float minimum = MINIMUM == 1 ? md_half(block + 2, subnormal) : d * (FIFTH == 1 ? -16.0f : -8.0f);
    if (FIFTH == 0) {
      return md_affine(minimum, d * md_unit(4 * r, subnormal), nibbles, 4, 4 * r, subnormal);
    }
    // Each multiplication spreads four neighbouring bits over bit 4 of four bytes.
    const uint fifths = block[2 + 2 * MINIMUM + 2 * r + part];
    const uint2 spread = uint2((fifths & 0x0fu) * 0x02040810u, (fifths & 0xf0u) * 0x00204081u) & 0x10101010u;
    const uint2 integers = ((nibbles >> (4 * r)) & 0x0f0f0f0fu) | spread;
    return md_affine(minimum, d * md_unit(0, subnormal), integers, 5, 0, subnormal);
  }
};

// MXFP4: a byte of exponent, and nibbles as in Q4_0. A nibble is a float with a sign, two bits of exponent and one of
// mantissa. With those bits in their places in a half, that half is the nibble's value / 2^14.
// The smallest scale, 2^-127, is treated as 0.
template <>
struct MdBlock<39> {
  enum { VALUES = 32, BYTES = 17, LANES = 2, CHUNKS = 2 };

  static uint start(uint part, uint r) {
    return 16 * r + 8 * part;
  }

  // The low (r = 0) or high nibbles of two bytes at any address. The addition carries each sign from bit 12 to bit 15.
  static float2 two_values(const device uchar* p, uint r, bool subnormal) {
    const uint nibbles = (as_type<uint>(ushort2(ushort(p[0]), ushort(p[1]))) << (9 - 4 * r)) & 0x1e001e00u;
    const uint halves = (nibbles + 0x70007000u) & 0x8e008e00u;
    return subnormal ? float2(as_type<half2>(halves))
                     : float2(md_widen(ushort(halves), false), md_widen(ushort(halves >> 16), false));
  }

  static float4 values(const device uchar* p, uint r, bool subnormal) {
    const float2 a = two_values(p, r, subnormal);
    const float2 b = two_values(p + 2, r, subnormal);
    return float4(a.x, a.y, b.x, b.y);
  }

  static MdWeights weights(const device uchar* block, uint part, uint r, bool subnormal) {
    const float scale = as_type<float>(uint(block[0]) << 23) * 16384.0f;
    const device uchar* p = block + 1 + 8 * part;
    return MdWeights{values(p, r, subnormal) * scale, values(p + 4, r, subnormal) * scale};
  }
};

// IQ4_XS: half d; 16 bits with the top two bits of each group's scale; 4 bytes with the scales' low nibbles; then eight
// groups of nibbles as in IQ4_NL. A scale is its six bits minus 32. Each part takes a group.
template <>
struct MdBlock<23> {
  enum { VALUES = 256, BYTES = 136, LANES = 8, CHUNKS = 4 };

  static uint start(uint part, uint r) {
    return 32 * part + 8 * r;
  }

  static MdWeights weights(const device uchar* block, uint part, uint r, bool subnormal) {
    const uint low = (uint(block[4 + part / 2]) >> (part % 2 * 4)) & 15;
    const uint high = (uint(block[2 + part / 4]) >> (part % 4 * 2)) & 3;
    const float scale = md_scale(md_half(block, subnormal), low | (high << 4), 32.0f, subnormal);
    return md_iq4(scale, md_aligned_bytes(block + 8 + 16 * part + r % 2 * 8), r / 2 * 4, subnormal);
  }
};

// Q2_K: for each 16 weights a byte, whose low nibble is the scale and high nibble the minimum; two halves of
// 128 weights, as 32 bytes of bit pairs; half d, dmin.
template <>
struct MdBlock<10> {
  enum { VALUES = 256, BYTES = 84, LANES = 8, CHUNKS = 4 };

  static uint start(uint part, uint r) {
    return part / 4 * 128 + 32 * r + part % 4 * 8;
  }

  static MdWeights weights(const device uchar* block, uint part, uint r, bool subnormal) {
    const ushort nibbles = block[start(part, r) / 16];
    const float2 scale_and_minimum = md_integers(as_type<uint>(ushort2(nibbles, nibbles)) & 0x00f0000fu, subnormal);
    const float units = md_unit(0, subnormal) * md_unit(2 * r, subnormal);
    const float scale = md_half(block + 80, subnormal) * units * scale_and_minimum.x;
    const float minimum = md_half(block + 82, subnormal) * -md_unit(4, subnormal) * scale_and_minimum.y;
    return md_affine(minimum, scale, md_bytes(block + 16 + 8 * part), 2, 2 * r, subnormal);
  }
};

// Q3_K: 32 bytes, whose bit g is the third bit of group g; bit pairs as in Q2_K; for each 16 weights a scale, plus 32,
// as 8 bytes of nibbles and 4 of bit pairs; half d. Each integer is stored with 4 added.
template <>
struct MdBlock<11> {
  enum { VALUES = 256, BYTES = 110, LANES = 8, CHUNKS = 4 };

  static uint start(uint part, uint r) {
    return part / 4 * 128 + 32 * r + part % 4 * 8;
  }

  static MdWeights weights(const device uchar* block, uint part, uint r, bool subnormal) {
    // Chunk r has scale number 8 * (part / 4) + 2 * r + side. Chunks 0 and 1 share the first word, and 2 and 3 the next.
    const uint side = part % 4 / 2;
    const uint top = part / 4 * 4;
    const device uchar* scales = block + 96 + side;
    const uint nibbles = as_type<uint>(ushort2(ushort(scales[r / 2 * 4]), ushort(scales[r / 2 * 4 + 2]))) >> top;
    const uint pairs = as_type<uint>(ushort2(ushort(scales[8]), ushort(scales[10]))) << (4 - top);
    const ushort2 both = as_type<ushort2>((nibbles & 0x000f000fu) | ((pairs >> (r / 2 * 2)) & 0x00300030u));
    const float scale = md_scale(md_half(block + 108, subnormal), r % 2 == 0 ? both.x : both.y, 32.0f, subnormal);

    const uint2 low = md_bytes(block + 32 + 8 * part);
    const uint2 thirds = md_bytes(block + part % 4 * 8) >> top;
    const MdWeights sum = md_affine(scale * -4.0f, scale * md_unit(2 * r, subnormal), low, 2, 2 * r, subnormal);
    return md_add_fields(sum, scale * (4.0f * md_unit(r, subnormal)), thirds, 1, r, subnormal);
  }
};

// Q8_0: half d; 32 signed bytes. Flipping the sign bit adds 128.
template <>
struct MdBlock<8> {
  enum { VALUES = 32, BYTES = 34, LANES = 4, CHUNKS = 1 };

  static uint start(uint part, uint r) {
    return 8 * (part + r);
  }

  static MdWeights weights(const device uchar* block, uint part, uint r, bool subnormal) {
    const float d = md_half(block, subnormal);
    const uint2 bytes = md_bytes(block + 2 + start(part, r)) ^ 0x80808080u;
    return md_affine(d * -128.0f, d * md_unit(0, subnormal), bytes, 8, 0, subnormal);
  }
};

// Q6_K, in two halves of 128 weights: 2 x 64 bytes of nibbles; 2 x 32 bytes of bit pairs;
// a signed byte of scale for each 16 weights; half d. Each integer is stored with 32 added.
template <>
struct MdBlock<14> {
  enum { VALUES = 256, BYTES = 210, LANES = 8, CHUNKS = 4 };

  static uint start(uint part, uint r) {
    return part / 4 * 128 + 32 * r + part % 4 * 8;
  }

  static MdWeights weights(const device uchar* block, uint part, uint r, bool subnormal) {
    const uint scale_plus_128 = uint(block[192 + start(part, r) / 16]) ^ 0x80u;
    const float scale = md_scale(md_half(block + 208, subnormal), scale_plus_128, 128.0f, subnormal);
    const uint column = part % 4 * 8;
    const uint shift = r / 2 * 4;
    const uint2 low = md_bytes(block + part / 4 * 64 + r % 2 * 32 + column);
    const uint2 high = md_bytes(block + 128 + part / 4 * 32 + column);
    const MdWeights sum = md_affine(scale * -32.0f, scale * md_unit(shift, subnormal), low, 4, shift, subnormal);
    return md_add_fields(sum, scale * (16.0f * md_unit(2 * r, subnormal)), high, 2, 2 * r, subnormal);
  }
};

// F32 and F16, in blocks of 32. Routers and other small matrices are floats, even in a quantized model.
template <int TYPE>
struct MdBlock<TYPE, MD_FLOATS> {
  enum { VALUES = 32, BYTES = TYPE == 0 ? 128 : 64, LANES = 4, CHUNKS = 1 };

  static uint start(uint part, uint r) {
    return 8 * (part + r);
  }

  static float4 values(const device uchar* block, uint first, bool subnormal) {
    if (TYPE == 0) {
      return *(const device float4*)(block + 4 * first);
    }
    const ushort4 bits = *(const device ushort4*)(block + 2 * first);
    return float4(
        md_widen(bits.x, subnormal), md_widen(bits.y, subnormal), md_widen(bits.z, subnormal), md_widen(bits.w, subnormal));
  }

  static MdWeights weights(const device uchar* block, uint part, uint r, bool subnormal) {
    return MdWeights{values(block, start(part, r), subnormal), values(block, start(part, r) + 4, subnormal)};
  }
};

template <int TYPE, int N_COLS, typename Unit>
inline const device uchar* md_row(const device Unit* weights, uint row) {
  return (const device uchar*)weights + size_t(row) * (N_COLS / MdBlock<TYPE>::VALUES * MdBlock<TYPE>::BYTES);
}
