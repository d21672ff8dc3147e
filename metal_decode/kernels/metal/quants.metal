// Unpacks GGUF's quantized block types. No other Metal file knows their layouts.
//
// LANES lanes share a block of VALUES weights. Each lane (its `part`) owns CHUNKS chunks of eight
// neighbouring weights. `start` says where in the block a chunk begins, and `chunk` unpacks it.
// Types are told apart by ggml's ids, because MLX passes only numbers and dtypes as template values.

#define MD_UNROLL _Pragma("clang loop unroll(full)")

// weight = d * scale * byte - dmin * offset, where d and dmin are the block's.
// Each word holds an even weight in its low byte and the next in its high byte.
struct MdChunk {
  ushort4 bytes;
  float scale;
  float offset;
};

inline float md_half(const device uchar* p) {
  return float(*(const device half*)p);
}

// Eight bytes at an address that is a multiple of 8.
inline ushort4 md_words(const device uchar* p) {
  return *(const device ushort4*)p;
}

// Eight bytes at any even address.
inline ushort4 md_loose_words(const device uchar* p) {
  return ushort4(*(const device packed_ushort4*)p);
}

// Low or high nibbles. High ones are left in place, at 16 times their value, to save the shift.
inline MdChunk md_nibbles(ushort4 words, bool high, float scale, float offset) {
  return MdChunk{words & ushort4(high ? 0xf0f0 : 0x0f0f), high ? scale * 0.0625f : scale, offset};
}

// From each byte, the bits under `mask` after a shift.
inline ushort4 md_field(ushort4 words, uint shift, ushort mask) {
  return (words >> ushort4(ushort(shift))) & ushort4(mask);
}

// Lookup tables for a nibble. The first 16 are the IQ4 types' values plus 128. The rest are twice MXFP4's, plus 12.
constant ushort MD_NIBBLE_VALUES[32] = {
    1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241,
    12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

inline ushort4 md_values(ushort4 ids) {
  return ushort4(
      MD_NIBBLE_VALUES[ids.x], MD_NIBBLE_VALUES[ids.y], MD_NIBBLE_VALUES[ids.z], MD_NIBBLE_VALUES[ids.w]);
}

// Low or high nibbles, through the table that starts at `first`.
inline ushort4 md_looked_up(ushort4 words, bool high, ushort first) {
  const ushort4 low_bytes = md_values(md_field(words, high ? 4 : 0, 15) + ushort4(first));
  const ushort4 high_bytes = md_values(md_field(words, high ? 12 : 8, 15) + ushort4(first));
  return low_bytes | (high_bytes << ushort4(8));
}

// Q4_K and Q5_K: half d, dmin; 12 bytes of 6-bit scales and minimums for eight groups of 32;
// [32 bytes, whose bit g is the fifth bit of group g]; 4 x 32 bytes, whose low nibbles are an even
// group and high nibbles the next. Parts 0-3 take groups 0, 1, 4 and 5, and parts 4-7 the others.
// These two types share the primary template, because Metal has no derived classes.
template <int TYPE, bool SMALL = (TYPE == 2 || TYPE == 3 || TYPE == 6 || TYPE == 7 || TYPE == 20)>
struct MdBlock {
  static_assert(TYPE == 12 || TYPE == 13, "no such block type");
  enum { BITS = TYPE == 12 ? 4 : 5, VALUES = 256, BYTES = 16 + 32 * BITS, LANES = 8, CHUNKS = 4 };

  static uint group(uint part, uint r) {
    return part / 4 * 2 + r % 2 + r / 2 * 4;
  }

  static uint start(uint part, uint r) {
    return 32 * group(part, r) + part % 4 * 8;
  }

  static float d(const device uchar* block) {
    return md_half(block);
  }

  static float dmin(const device uchar* block) {
    return md_half(block + 2);
  }

  static MdChunk chunk(const device uchar* block, uint part, uint r) {
    // Groups 0-3 keep six bits in a byte each. Groups 4-7 keep a nibble in the last four bytes, and
    // two bits on top of the others' bytes. A word holds two groups.
    const device ushort* fields = (const device ushort*)(block + 4) + part / 4;
    const uint scales = r < 2 ? fields[0] & 0x3f3f : (fields[4] & 0x0f0f) | ((fields[0] & 0xc0c0) >> 2);
    const uint minimums = r < 2 ? fields[2] & 0x3f3f : ((fields[4] >> 4) & 0x0f0f) | ((fields[2] & 0xc0c0) >> 2);
    const float scale = float((scales >> (r % 2 * 8)) & 0xff);
    const float offset = float((minimums >> (r % 2 * 8)) & 0xff);

    const uint column = part % 4 * 8;
    const ushort4 nibbles = md_words(block + (BYTES - 128) + part / 4 * 32 + r / 2 * 64 + column);
    if (BITS == 4) {
      return md_nibbles(nibbles, r % 2 == 1, scale, offset);
    }
    const ushort4 fifth = md_field(md_words(block + 16 + column), group(part, r), 0x0101);
    return MdChunk{md_field(nibbles, r % 2 * 4, 0x0f0f) | (fifth << ushort4(4)), scale, offset};
  }
};

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: half d; [half minimum]; [32 fifth bits]; 16 bytes whose low nibbles are weights
// 0-15 and high nibbles 16-31. Without a minimum, the integers are centred.
template <int TYPE>
struct MdBlock<TYPE, true> {
  enum { MINIMUM = (TYPE == 3 || TYPE == 7) ? 1 : 0, FIFTH = (TYPE == 6 || TYPE == 7) ? 1 : 0 };
  enum { VALUES = 32, BYTES = 18 + 2 * MINIMUM + 4 * FIFTH, LANES = 2, CHUNKS = 2 };

  static uint start(uint part, uint r) {
    return 16 * r + 8 * part;
  }

  static float d(const device uchar* block) {
    return md_half(block);
  }

  static float dmin(const device uchar* block) {
    return MINIMUM == 1 ? -md_half(block + 2) : (TYPE == 20 ? 128.0f : FIFTH == 1 ? 16.0f : 8.0f) * md_half(block);
  }

  static MdChunk chunk(const device uchar* block, uint part, uint r) {
    const ushort4 nibbles = md_loose_words(block + (BYTES - 16) + 8 * part);
    if (TYPE == 20) {
      return MdChunk{md_looked_up(nibbles, r == 1, 0), 1.0f, 1.0f};
    }
    if (FIFTH == 0) {
      return md_nibbles(nibbles, r == 1, 1.0f, 1.0f);
    }
    const ushort4 pairs = ushort4(ushort(block[2 + 2 * MINIMUM + 2 * r + part])) >> ushort4(0, 2, 4, 6);
    const ushort4 fifth = ((pairs & ushort4(1)) << ushort4(4)) | ((pairs & ushort4(2)) << ushort4(11));
    return MdChunk{md_field(nibbles, 4 * r, 0x0f0f) | fifth, 1.0f, 1.0f};
  }
};

// MXFP4: a byte of exponent, and nibbles as in Q4_0. A scale below 2^-126 is 0.
template <>
struct MdBlock<39> {
  enum { VALUES = 32, BYTES = 17, LANES = 2, CHUNKS = 2 };

  static uint start(uint part, uint r) {
    return 16 * r + 8 * part;
  }

  static float d(const device uchar* block) {
    return as_type<float>(uint(max(int(block[0]) - 1, 0)) << 23);
  }

  static float dmin(const device uchar* block) {
    return 12.0f * d(block);
  }

  static MdChunk chunk(const device uchar* block, uint part, uint r) {
    const device uchar* p = block + 1 + 8 * part;  // At any address.
    const ushort4 low_bytes = ushort4(ushort(p[0]), ushort(p[2]), ushort(p[4]), ushort(p[6]));
    const ushort4 high_bytes = ushort4(ushort(p[1]), ushort(p[3]), ushort(p[5]), ushort(p[7]));
    return MdChunk{md_looked_up(low_bytes | (high_bytes << ushort4(8)), r == 1, 16), 1.0f, 1.0f};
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

  static float d(const device uchar* block) {
    return md_half(block);
  }

  static float dmin(const device uchar* block) {
    return 128.0f * md_half(block);
  }

  static MdChunk chunk(const device uchar* block, uint part, uint r) {
    const uint low = (uint(block[4 + part / 2]) >> (part % 2 * 4)) & 15;
    const uint high = (uint(block[2 + part / 4]) >> (part % 4 * 2)) & 3;
    const float scale = float(low | (high << 4)) - 32.0f;
    return MdChunk{md_looked_up(md_words(block + 8 + 16 * part + r % 2 * 8), r >= 2, 0), scale, scale};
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

  static float d(const device uchar* block) {
    return md_half(block + 80);
  }

  static float dmin(const device uchar* block) {
    return md_half(block + 82);
  }

  static MdChunk chunk(const device uchar* block, uint part, uint r) {
    const uint nibbles = block[start(part, r) / 16];
    return MdChunk{
        md_field(md_loose_words(block + 16 + 8 * part), 2 * r, 0x0303), float(nibbles & 15), float(nibbles >> 4)};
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

  static float d(const device uchar* block) {
    return md_half(block + 108);
  }

  static float dmin(const device uchar* block) {
    return 4.0f * md_half(block + 108);
  }

  static MdChunk chunk(const device uchar* block, uint part, uint r) {
    const uint sub_block = start(part, r) / 16;
    const uint nibble = (uint(block[96 + sub_block % 8]) >> (sub_block / 8 * 4)) & 15;
    const uint pair = (uint(block[104 + sub_block % 4]) >> (sub_block / 4 * 2)) & 3;
    const float scale = float(nibble | (pair << 4)) - 32.0f;
    const ushort4 low = md_field(md_loose_words(block + 32 + 8 * part), 2 * r, 0x0303);
    const ushort4 third = md_field(md_loose_words(block + part % 4 * 8), part / 4 * 4 + r, 0x0101);
    return MdChunk{low | (third << ushort4(2)), scale, scale};
  }
};

// Q8_0: half d; 32 signed bytes. Flipping the sign bit adds 128.
template <>
struct MdBlock<8> {
  enum { VALUES = 32, BYTES = 34, LANES = 4, CHUNKS = 1 };

  static uint start(uint part, uint r) {
    return 8 * (part + r);
  }

  static float d(const device uchar* block) {
    return md_half(block);
  }

  static float dmin(const device uchar* block) {
    return 128.0f * md_half(block);
  }

  static MdChunk chunk(const device uchar* block, uint part, uint r) {
    return MdChunk{md_loose_words(block + 2 + start(part, r)) ^ ushort4(0x8080), 1.0f, 1.0f};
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

  static float d(const device uchar* block) {
    return md_half(block + 208);
  }

  static float dmin(const device uchar* block) {
    return 32.0f * md_half(block + 208);
  }

  static MdChunk chunk(const device uchar* block, uint part, uint r) {
    const uint column = part % 4 * 8;
    const ushort4 low = md_field(md_loose_words(block + part / 4 * 64 + r % 2 * 32 + column), r / 2 * 4, 0x0f0f);
    const ushort4 high = md_field(md_loose_words(block + 128 + part / 4 * 32 + column), 2 * r, 0x0303);
    const device int8_t* scales = (const device int8_t*)(block + 192);
    const float scale = float(scales[start(part, r) / 16]);
    return MdChunk{low | (high << ushort4(4)), scale, scale};
  }
};

// A chunk's eight weights as numbers: the first four, and the last four.
struct MdWeights {
  float4 first;
  float4 second;
};

template <int TYPE>
inline MdWeights md_weights(const device uchar* block, uint part, uint r) {
  const MdChunk chunk = MdBlock<TYPE>::chunk(block, part, r);
  const float scale = MdBlock<TYPE>::d(block) * chunk.scale;
  const float offset = MdBlock<TYPE>::dmin(block) * chunk.offset;
  const float4 even = scale * float4(md_field(chunk.bytes, 0, 0x00ff)) - offset;
  const float4 odd = scale * float4(md_field(chunk.bytes, 8, 0x00ff)) - offset;
  return MdWeights{float4(even.x, odd.x, even.y, odd.y), float4(even.z, odd.z, even.w, odd.w)};
}

template <int TYPE, int N_COLS, typename Unit>
inline const device uchar* md_row(const device Unit* weights, uint row) {
  return (const device uchar*)weights + size_t(row) * (N_COLS / MdBlock<TYPE>::VALUES * MdBlock<TYPE>::BYTES);
}
