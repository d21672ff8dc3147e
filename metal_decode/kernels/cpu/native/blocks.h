// GGUF's block types. Each is unpacked here and nowhere else.
//
// A quantized type gives `quants(block, g)`, the integers of its g-th group of 32 values, and
// `scales(block)`, with a lane for each span of kSpan values: weight = scale * quant - offset.
// A type with one span in a block repeats it in every lane.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

struct F32 {
  static constexpr int kValues = 1, kBytes = 4;
  MD_INLINE F32x8 eight(const uint8_t* p) { return load<F32x8>(p); }
  MD_INLINE float one(const uint8_t* p) { return load<float>(p); }
};

struct F16 {
  static constexpr int kValues = 1, kBytes = 2;
  MD_INLINE F32x8 eight(const uint8_t* p) { return load_halves(p); }
  MD_INLINE float one(const uint8_t* p) { return half_to_float(load<uint16_t>(p)); }
};

struct BF16 {
  static constexpr int kValues = 1, kBytes = 2;
  MD_INLINE F32x8 eight(const uint8_t* p) { return F32x8(U32x8(widen_words(p)) << 16); }
  MD_INLINE float one(const uint8_t* p) { return __builtin_bit_cast(float, uint32_t(load<uint16_t>(p)) << 16); }
};

struct Scales {
  F32x8 scale[2], offset[2];  // The second vectors are for a block of sixteen spans.
};

// half d; int8 q[32]
struct Q8_0 {
  static constexpr int kValues = 32, kBytes = 34, kSpan = 32, kBits = 8;
  using Quants = I8x32;
  MD_INLINE Quants quants(const uint8_t* block, int) { return load<I8x32>(block + 2); }
  MD_INLINE Scales scales(const uint8_t* block) { return {{splat_half(block)}, {}}; }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: half d; [half min]; [uint32 fifth bits]; 16 bytes whose low nibbles are
// values 0-15 and whose high nibbles are values 16-31. Without a minimum, the integers are centred.
template <int Bits, bool HasMinimum> struct Nibbles {
  static constexpr int kHead = HasMinimum ? 4 : 2;
  static constexpr int kValues = 32, kBytes = kHead + 4 * Bits, kSpan = 32, kBits = Bits;
  using Quants = U8x32;

  MD_INLINE Quants quants(const uint8_t* block, int) {
    const U8x32 low = U8x32(U32x8(load_twice(block + kBytes - 16)) >> U32x8{0, 0, 0, 0, 4, 4, 4, 4}) & 15;
    if (Bits == 4) return low;
    const U8x32 byte = U8x32(U32x8{0, 0, 1, 1, 2, 2, 3, 3} * 0x01010101);
    const U8x32 bit = U8x32(U32x8{1, 16, 1, 16, 1, 16, 1, 16} * 0x08040201);
    return low | (U8x32((pick(splat4(load<uint32_t>(block + kHead)), byte) & bit) == bit) & 16);
  }

  MD_INLINE Scales scales(const uint8_t* block) {
    const F32x8 d = splat_half(block);
    return {{d}, {HasMinimum ? -splat_half(block + 2) : d * float(1 << (Bits - 1))}};
  }
};

// Q4_K and Q5_K: half d, dmin; 12 bytes of 6-bit scales and minimums; [32 bytes, whose bit g is the
// fifth bit of group g]; 4 x 32 bytes, whose low nibbles are an even group and high nibbles the next.
template <int Bits> struct KNibbles {
  static constexpr int kValues = 256, kBytes = 16 + 32 * Bits, kSpan = 32, kBits = Bits;
  using Quants = U8x32;

  MD_INLINE Quants quants(const uint8_t* block, int g) {
    const U8x32 low = bits(load<U8x32>(block + kBytes - 128 + g / 2 * 32), g % 2 * 4, 0, 15);
    return Bits == 4 ? low : low | bits(load<U8x32>(block + 16), g, 4, 16);
  }

  // Groups 0-3 keep six bits in a byte each. Groups 4-7 keep a nibble in the last four bytes, and
  // two bits on top of the others' bytes. One multiply-add joins the pieces, as 16 times the value.
  MD_INLINE Scales scales(const uint8_t* block) {
    const U8x32 from = {4,  4, 8,  8, 5,  5, 9,  9, 6,  6, 10, 10, 7,  7, 11, 11,
                        12, 4, 12, 8, 13, 5, 13, 9, 14, 6, 14, 10, 15, 7, 15, 11};
    constexpr uint32_t kWhole = 0x003f003f, kSplit = 0xc0f0c00f, kWholeBy = 0x00100010, kSplitBy = 0x04010410;
    const U8x32 mask = U8x32(U32x8{kWhole, kWhole, kWhole, kWhole, kSplit, kSplit, kSplit, kSplit});
    const I8x32 by = I8x32(U32x8{kWholeBy, kWholeBy, kWholeBy, kWholeBy, kSplitBy, kSplitBy, kSplitBy, kSplitBy});
    const I32x8 both = I32x8(U16x16(pair_products(pick(load_twice(block), from) & mask, by)) >> 4);
    return {{to_float(both & 0xffff) * splat_half(block)}, {to_float(both >> 16) * splat_half(block + 2)}};
  }
};

// Two halves of 128 values: 2 x 64 bytes of nibbles; 2 x 32 bytes of bit pairs; int8 scales[16]; half d.
struct Q6_K {
  static constexpr int kValues = 256, kBytes = 210, kSpan = 16, kBits = 6;
  using Quants = U8x32;

  MD_INLINE Quants quants(const uint8_t* block, int g) {
    const U8x32 low = bits(load<U8x32>(block + g / 4 * 64 + g % 2 * 32), g % 4 / 2 * 4, 0, 15);
    return low | bits(load<U8x32>(block + 128 + g / 4 * 32), g % 4 * 2, 4, 0x30);
  }

  MD_INLINE Scales scales(const uint8_t* block) {
    const F32x8 d = splat_half(block + 208);
    const F32x8 a = to_float(widen_signed_bytes(block + 192)) * d, b = to_float(widen_signed_bytes(block + 200)) * d;
    return {{a, b}, {a * 32.0f, b * 32.0f}};
  }
};

template <class Type> void dequantize(const uint8_t* row, int width, float* out) {
  for (int at = 0; at < width; at += Type::kValues, row += Type::kBytes) {
    if constexpr (Type::kValues == 1) {
      out[at] = Type::one(row);
    } else {
      const Scales s = Type::scales(row);
      for (int g = 0; g < Type::kValues / kGroup; g++) {
        const auto quants = Type::quants(row, g);
        for (int i = 0; i < kGroup; i++) {
          const int span = (g * kGroup + i) / Type::kSpan;
          out[at + g * kGroup + i] = s.scale[span / 8][span % 8] * quants[i] - s.offset[span / 8][span % 8];
        }
      }
    }
  }
}

}  // namespace
}  // namespace md
