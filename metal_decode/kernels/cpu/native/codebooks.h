// The IQ1, IQ2 and IQ3 types, whose weights are entries of a codebook. An entry is eight neighbouring weights, or four
// in the IQ3 types.
//
// A strip keeps the file's indexes, signs and scales, and is as large as they are. A product looks one block at a time
// up into nibbles, which qmatmul.h then multiplies like any other type. kernels/codebooks.py makes the codebooks, in
// which an entry has the rank of weight i in byte i % 4, in the low nibble for i < 4 and otherwise in the high one.
#pragma once

#include "qmatmul.h"

namespace md {
namespace {

// A block after the lookup, with the methods of quants.h: weight = scale * multiplier * (integer - centre).
// With 4 bits the nibbles are the integers, and with 7 they index `table`.
template <int SubBlock, int Bits> struct alignas(64) LookedUp {
  static constexpr int kGroups = 8, kSubBlock = SubBlock, kBits = Bits;
  Sums scales;
  Words<kPanel / SubBlock / 4> odd_scales;
  Quads<4> quads[8];
  const Table* table;
  float centre;

  // Each of the four bytes has a sub-block's scale s, whose multiplier is 2s + 1.
  MD_METHOD void set_scales(int i, int h, U8xN s) { store(odd_scales.rows[i] + kLanes * h, s + s + 1); }
  MD_METHOD void set_eight(int g, int k, int h, U32xN nibbles) { store(quads[g].words.rows[k] + kLanes * h, nibbles); }

  MD_METHOD U8xN quad(int g, int q, int h) const { return Bits == 4 ? quads[g](q, h) : (*table)(quads[g](q, h)); }
  MD_METHOD U8xN multipliers(int sub, int h) const { return odd_scales(sub / 4, h); }
  MD_METHOD F32xN minimum(int sub, int h) const { return byte_to_float(multipliers(sub, h), sub % 4); }
  MD_METHOD F32xN scale(int h) const { return scales[h]; }
  MD_METHOD F32xN minimum_scale(int h) const { return scales[h] * centre; }
};

// The word whose byte k is byte(k).
template <class Byte> MD_INLINE uint32_t word_of(Byte byte) {
  return (byte(0) & 255) | (byte(1) & 255) << 8 | (byte(2) & 255) << 16 | uint32_t(byte(3)) << 24;
}
// The word that has nibble(i) in byte i % 4, like a codebook's entry.
template <class Nibble> MD_INLINE uint32_t nibbles_of(Nibble nibble) {
  return word_of([&](int j) { return nibble(j) | nibble(j + 4) << 4; });
}

// Four codebook indexes for each group, of 8 + HighBits bits. `index(g, k)` gives `pack` the row's indexes.
// In the result of `unpack`, `entries` looks all four up, and `pair` has indexes k and k + 2 in each lane.
template <int HighBits> struct Indexes {
  Words<8> low;
  Quads<HighBits> high;

  struct Unpacked {
    Words<2> pairs[8];
    MD_METHOD U16xN pair(int g, int k, int h) const { return U16xN(pairs[g](k, h)); }
    MD_METHOD void entries(const uint32_t* codebook, int g, int h, U32xN (&out)[4]) const {
      MD_UNROLL for (int k = 0; k < 2; k++) {
        U32xN two[2];
        gather<2>(codebook, pairs[g].rows[k] + kLanes * h, two);
        out[k] = two[0], out[k + 2] = two[1];
      }
    }
  };
  template <class Index> MD_METHOD void pack(int row, Index index) {
    for (int g = 0; g < 8; g++) low.rows[g][row] = word_of([&](int k) { return index(g, k); });
    high.pack(row, [&](int g) { return word_of([&](int k) { return index(g, k) >> 8; }); });
  }
  MD_METHOD const Unpacked& unpack(Unpacked& out) const {
    MD_KEEP_LOOP for (int h = 0; h < kParts; h++) {
      MD_UNROLL for (int g = 0; g < 8; g++) {
        const U16xN lows = U16xN(low(g, h)), highs = U16xN(high(g, h));
        store(out.pairs[g].rows[0] + kLanes * h, (lows & 0xff) | highs << 8);
        store(out.pairs[g].rows[1] + kLanes * h, lows >> 8 | (highs & 0xff00));
      }
    }
    return out;
  }
};

template <> struct Indexes<0> {
  Words<8> low;

  struct Unpacked {};
  template <class Index> MD_METHOD void pack(int row, Index index) {
    for (int g = 0; g < 8; g++) low.rows[g][row] = word_of([&](int k) { return index(g, k); });
  }
  MD_METHOD const Indexes& unpack(Unpacked&) const { return *this; }
  MD_METHOD U16xN pair(int g, int k, int h) const { return U16xN(low(g, h)) >> 8 * k & 0xff; }
  MD_METHOD void entries(const uint32_t* codebook, int g, int h, U32xN (&out)[4]) const {
    gather<4>(codebook, low.rows[g] + kLanes * h, out);
  }
};

// A codebook of the IQ2 or IQ3 types. `entries` looks up a group's four indexes.
template <int Entries, int EntryValues> struct Codebook {
  const uint32_t* words;
  MD_METHOD void entries(const auto& indexes, int g, int h, U32xN (&out)[4]) const { indexes.entries(words, g, h, out); }
};

#ifdef MD_PERMUTED_ENTRIES
// A small codebook is looked up by permutes, 32 entries at a time. That needs entries of 16 bits, so the ranks in a
// word's high half move into the unused bits of its low half.
template <int Entries, int EntryValues>
  requires(Entries <= MD_PERMUTED_ENTRIES)
struct Codebook<Entries, EntryValues> {
  static constexpr int kShift = EntryValues == 8 ? 14 : 12;
  static constexpr uint32_t kRanks = EntryValues == 8 ? 0x33333333 : 0x07070707;
  alignas(64) uint16_t halves[Entries];

  MD_METHOD explicit Codebook(const uint32_t* words) {
    for (int e = 0; e < Entries; e++) halves[e] = words[e] | words[e] >> 16 << (16 - kShift);
  }
  MD_METHOD void entries(const auto& indexes, int g, int h, U32xN (&out)[4]) const {
    MD_UNROLL for (int k = 0; k < 2; k++) {
      const U32xN two = U32xN(permute<Entries>(halves, indexes.pair(g, k, h)));
      out[k] = (two & (kRanks & 0xffff)) | (two << kShift & (kRanks << 16));
      out[k + 2] = (two >> 16 & (kRanks & 0xffff)) | (two >> (16 - kShift) & (kRanks << 16));
    }
  }
};
#endif

// The IQ2 and IQ3 types, whose codebooks hold magnitudes. The next five structs read a block of the file:
//   index(block, e)    the codebook index of entry e
//   signs(block, i)    a bit for each of weights 8i to 8i + 7. With kSevenSigns, the last is the parity of the others.
//   scale(block, sub)  a sub-block's scale, in the low four bits
// Each block starts with half d, and weight = d * kUnit * (2 * scale + 1) * (integer - kCentre). A nibble is a
// magnitude's rank, plus 8 if the weight is negative, and kIntegers maps it to that integer.

constexpr Table kIq2Integers({51, 68, 86, 0, 0, 0, 0, 0, 35, 18, 0, 0, 0, 0, 0, 0});
constexpr Table kIq3Integers({33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0});

// For each group: four indexes of a byte, and a uint32 with 4 x 7 signs and the scale.
struct IQ2_XXS {
  static constexpr int kEntryValues = 8, kIndexBits = 8, kSubBlock = 32, kSevenSigns = true;
  static constexpr float kUnit = 0.125f, kCentre = 43;
  static constexpr const Table* kIntegers = &kIq2Integers;
  MD_INLINE int index(const uint8_t* block, int e) { return block[2 + e / 4 * 8 + e % 4]; }
  MD_INLINE int signs(const uint8_t* block, int i) { return four_bytes(block + 6, i / 4 * 2, i % 4 * 7) & 127; }
  MD_INLINE int scale(const uint8_t* block, int sub) { return block[9 + 8 * sub] >> 4; }
};

// For each entry a uint16, with the index below seven signs; 8 bytes of scales.
struct IQ2_XS : IQ2_XXS {
  static constexpr int kIndexBits = 9, kSubBlock = 16;
  MD_INLINE int index(const uint8_t* block, int e) { return load<uint16_t>(block + 2 + 2 * e) & 511; }
  MD_INLINE int signs(const uint8_t* block, int i) { return block[3 + 2 * i] >> 1; }
  MD_INLINE int scale(const uint8_t* block, int sub) { return block[66 + sub / 2] >> sub % 2 * 4; }
};

// The indexes' low bytes; 32 bytes of signs; the indexes' top two bits; 8 bytes of scales.
struct IQ2_S : IQ2_XXS {
  static constexpr int kIndexBits = 10, kSubBlock = 16, kSevenSigns = false;
  MD_INLINE int index(const uint8_t* block, int e) { return block[2 + e] | (block[66 + e / 4] >> e % 4 * 2 & 3) << 8; }
  MD_INLINE int signs(const uint8_t* block, int i) { return block[34 + i]; }
  MD_INLINE int scale(const uint8_t* block, int sub) { return block[74 + sub / 2] >> sub % 2 * 4; }
};

// 64 indexes of a byte; for each group a uint32 with 4 x 7 signs and the scale.
struct IQ3_XXS {
  static constexpr int kEntryValues = 4, kIndexBits = 8, kSubBlock = 32, kSevenSigns = true;
  static constexpr float kUnit = 0.5f, kCentre = 31;
  static constexpr const Table* kIntegers = &kIq3Integers;
  MD_INLINE int index(const uint8_t* block, int e) { return block[2 + e]; }
  MD_INLINE int signs(const uint8_t* block, int i) { return four_bytes(block + 66, i / 4, i % 4 * 7) & 127; }
  MD_INLINE int scale(const uint8_t* block, int sub) { return block[69 + 4 * sub] >> 4; }
};

// The indexes' low bytes; their ninth bits; 32 bytes of signs; 4 bytes of scales. The magnitudes are 1, 3, ... 15, so
// the integer is 8 + rank or 7 - rank, and needs no table.
struct IQ3_S {
  static constexpr int kEntryValues = 4, kIndexBits = 9, kSubBlock = 32, kSevenSigns = false;
  static constexpr float kUnit = 2, kCentre = 7.5f;
  static constexpr const Table* kIntegers = nullptr;
  MD_INLINE int index(const uint8_t* block, int e) { return block[2 + e] | (block[66 + e / 8] >> e % 8 & 1) << 8; }
  MD_INLINE int signs(const uint8_t* block, int i) { return block[74 + i]; }
  MD_INLINE int scale(const uint8_t* block, int sub) { return block[106 + sub / 2] >> sub % 2 * 4; }
};

// A strip of one of those types. A group's word of `signs` has the sign of weight 8k + i in bit k of nibble i, as
// `nibbles_of` numbers them. With seven signs, the top nibble of word g holds sub-block g's scale instead.
template <class Type> struct SignedEntries {
  static constexpr int kEntries = 1 << Type::kIndexBits, kPerEight = 8 / Type::kEntryValues;
  static constexpr int kScalesInSigns = Type::kSevenSigns ? 8 : 0;
  static constexpr int kScaleWords = (kPanel / Type::kSubBlock - kScalesInSigns) / 8;
  static constexpr bool kHasTable = Type::kCentre > 15;
  using Result = LookedUp<Type::kSubBlock, kHasTable ? 7 : 4>;
  using Entries = Codebook<kEntries, Type::kEntryValues>;
  using TypeIndexes = Indexes<Type::kIndexBits - 8>;
  Halves d;
  Words<8 + kScaleWords> signs;  // The other scales follow the signs.
  TypeIndexes indexes[kPerEight];

  void pack(int row, const uint8_t* block) {
    d.pack(row, block);
    for (int i = 0; i < kPerEight; i++)
      indexes[i].pack(row, [=](int g, int k) { return Type::index(block, (4 * g + k) * kPerEight + i); });
    for (int g = 0; g < 8; g++) {
      uint32_t word = Type::kSevenSigns ? uint32_t(Type::scale(block, g)) << 28 : 0;
      for (int k = 0; k < 4; k++) {
        const uint32_t eight = Type::signs(block, 4 * g + k);
        word |= (spread_bits(eight & 15) | spread_bits(eight >> 4) << 4) << k;
      }
      signs.rows[g][row] = word;
    }
    for (int i = 0; i < kScaleWords; i++)
      signs.rows[8 + i][row] = nibbles_of([=](int j) { return Type::scale(block, kScalesInSigns + 8 * i + j) & 15; });
  }

  MD_METHOD void look_up(const Entries& __restrict codebook, Result& __restrict out) const {
    out.table = Type::kIntegers, out.centre = Type::kCentre;
    typename TypeIndexes::Unpacked scratch[kPerEight];
    const auto& first = indexes[0].unpack(scratch[0]);
    const auto& second = kPerEight == 1 ? first : indexes[kPerEight - 1].unpack(scratch[kPerEight - 1]);
    MD_KEEP_LOOP for (int h = 0; h < kParts; h++) {
      out.scales[h] = d(h) * Type::kUnit;
      MD_UNROLL for (int i = 0; i < kScalesInSigns / 4; i++) {
        U32xN four{};
        MD_UNROLL for (int j = 0; j < 4; j++) four |= U32xN(signs(4 * i + j, h)) >> 28 << 8 * j;
        out.set_scales(i, h, U8xN(four));
      }
      MD_UNROLL for (int i = 0; i < 2 * kScaleWords; i++)
        out.set_scales(kScalesInSigns / 4 + i, h, bits(signs(8 + i / 2, h), i % 2 * 4, 0, 15));
      MD_KEEP_LOOP for (int g = 0; g < 8; g++) {
        U32xN negative = U32xN(signs(g, h));
        if constexpr (Type::kSevenSigns) {  // The XOR of all eight nibbles turns the scale into the others' parity.
          U32xN all = negative ^ negative << 16;
          all ^= all << 8;
          negative ^= (all ^ all << 4) & 0xf0000000;
        }
        U32xN low[4], high[4] = {};
        codebook.entries(first, g, h, low);
        if constexpr (kPerEight == 2) codebook.entries(second, g, h, high);
        MD_UNROLL for (int k = 0; k < 4; k++) {
          const U32xN flips = kHasTable ? negative << (3 - k) & 0x88888888 : 0x88888888 - (negative >> k & 0x11111111);
          out.set_eight(g, k, h, (low[k] | high[k] << 4) ^ flips);
        }
      }
    }
  }
};

// The IQ1 types, whose codebook holds -1, 0 and 1: weight = d * (2 * scale + 1) * (value + delta), where delta is 1/8,
// or -1/8 if its bit is set. The integer is 4 * rank, plus 1 for a positive delta.
// `is_positive(g, k, h)` has that 1 in every nibble.
template <class Result, class IsPositive>
MD_INLINE void look_up_ternary(const Indexes<3>& indexes, const Halves& d, const uint32_t* __restrict codebook,
                               Result& __restrict out, IsPositive is_positive) {
  out.centre = 4.5f;
  Indexes<3>::Unpacked unpacked;
  indexes.unpack(unpacked);
  MD_KEEP_LOOP for (int h = 0; h < kParts; h++) {
    out.scales[h] = d(h) * 0.25f;
    MD_KEEP_LOOP for (int g = 0; g < 8; g++) {
      U32xN ranks[4];
      unpacked.entries(codebook, g, h, ranks);
      MD_UNROLL for (int k = 0; k < 4; k++) out.set_eight(g, k, h, ranks[k] << 2 | is_positive(g, k, h));
    }
  }
}
MD_INLINE U32xN ones_unless_bit(U8xN word, int bit) {
  return ~U32xN(I32xN(U32xN(word) << (31 - bit)) >> 31) & 0x11111111;
}

// half d; the indexes' low bytes; for each group a uint16 with 4 x 3 high bits, a 3-bit scale, and the delta's bit.
struct IQ1_S {
  static constexpr int kEntries = 2048;
  using Entries = const uint32_t*;
  using Result = LookedUp<32, 4>;
  Halves d;
  Words<1> scales_and_deltas;
  Indexes<3> indexes;

  void pack(int row, const uint8_t* block) {
    const auto fields = [=](int g) { return load<uint16_t>(block + 34 + 2 * g); };
    d.pack(row, block), scales_and_deltas.rows[0][row] = nibbles_of([=](int g) { return fields(g) >> 12; });
    indexes.pack(row, [=](int g, int k) { return block[2 + 4 * g + k] | (fields(g) >> 3 * k & 7) << 8; });
  }
  MD_METHOD void look_up(const uint32_t* codebook, Result& out) const {
    MD_UNROLL for (int i = 0; i < 2 * kParts; i++)
      out.set_scales(i % 2, i / 2, bits(scales_and_deltas(0, i / 2), i % 2 * 4, 0, 7));
    look_up_ternary(indexes, d, codebook, out, [&](int g, int, int h) MD_LAMBDA {
      return ones_unless_bit(scales_and_deltas(0, h), g % 4 * 8 + g / 4 * 4 + 3);
    });
  }
};

// The indexes' low bytes; for each entry a nibble with 3 high bits and the delta's bit; four uint16s, each with four
// 3-bit scales below a nibble of half d.
// `pack` puts scale j < 8 and the top bit of scale 8 + j in nibble j of `scales`, and the other bits in `pairs`.
struct IQ1_M {
  static constexpr int kEntries = 2048;
  using Entries = const uint32_t*;
  using Result = LookedUp<16, 4>;
  Halves d, pairs;
  Words<1> scales, deltas;
  Indexes<3> indexes;

  void pack(int row, const uint8_t* block) {
    const auto high = [=](int e) { return block[32 + e / 2] >> e % 2 * 4; };
    const auto scale = [=](int sub) { return load<uint16_t>(block + 48 + sub / 4 * 2) >> sub % 4 * 3 & 7; };
    uint32_t half = 0, low_bits = 0, delta_bits = 0;
    for (int i = 0; i < 4; i++) half |= block[49 + 2 * i] >> 4 << 4 * i;
    for (int j = 0; j < 8; j++) low_bits |= (scale(8 + j) & 3) << (j % 2 * 8 + j % 4 / 2 * 4 + j / 4 * 2);
    for (int e = 0; e < 32; e++) delta_bits |= uint32_t(high(e) >> 3 & 1) << e;
    d.rows[row] = half, pairs.rows[row] = low_bits, deltas.rows[0][row] = delta_bits;
    scales.rows[0][row] = nibbles_of([=](int j) { return scale(j) | scale(8 + j) >> 2 << 3; });
    indexes.pack(row, [=](int g, int k) { return block[4 * g + k] | (high(4 * g + k) & 7) << 8; });
  }
  MD_METHOD void look_up(const uint32_t* codebook, Result& out) const {
    MD_UNROLL for (int h = 0; h < kParts; h++) {
      const U32xN low = U32xN(widen_u16(pairs.rows + kLanes * h));
      MD_UNROLL for (int i = 0; i < 2; i++) {
        out.set_scales(i, h, bits(scales(0, h), 4 * i, 0, 7));
        out.set_scales(2 + i, h, bits(scales(0, h), 4 * i + 3, 2, 4) | bits(U8xN(low | low << 12), 2 * i, 0, 3));
      }
    }
    look_up_ternary(indexes, d, codebook, out, [&](int g, int k, int h) MD_LAMBDA {
      return ones_unless_bit(deltas(0, h), 4 * g + k);
    });
  }
};

template <class Block> struct CodebookFormat {
  using Result = typename Block::Result;
  using Entries = typename Block::Entries;
  static constexpr int kValues = kPanel, kBytes = sizeof(Block) / kStripRows, kCodebookEntries = Block::kEntries;
  static constexpr auto pack = pack_strip<Block, kValues>;

  MD_NOINLINE static void look_up(const uint8_t* block, const Entries& codebook, Result& out) {
    reinterpret_cast<const Block*>(block)->look_up(codebook, out);
  }

  static void multiply(Strips strips, const Activations& x, float* results) {
    memset(results, 0, strips.count * x.tokens * sizeof(Sums));
    const Entries codebook{strips.codebook};
    Result blocks[kStreams];
    const Strips looked_up{reinterpret_cast<const uint8_t*>(blocks), sizeof *blocks, strips.count};
    for (int column = 0; column < x.n_cols; column += kPanel, strips.first += sizeof(Block)) {
      for (int s = 0; s < strips.count; s++) {
        prefetch<sizeof(Block)>(strips.first + s * strips.stride, sizeof(Block));
        look_up(strips.first + s * strips.stride, codebook, blocks[s]);
      }
      StripFormat<Result, 0>::add_panel(looked_up, x, column, reinterpret_cast<Sums*>(results));
    }
  }

  static void dequantize(Strips strip, int row, int n_cols, float* out) {
    const Entries codebook{strip.codebook};
    Result block;
    for (int column = 0; column < n_cols; column += kPanel, strip.first += sizeof(Block)) {
      look_up(strip.first, codebook, block);
      StripFormat<Result>::dequantize({reinterpret_cast<const uint8_t*>(&block)}, row, kPanel, out + column);
    }
  }
};

}  // namespace
}  // namespace md
