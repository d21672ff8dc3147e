// One row of weights, straight from the file, times one token: the whole cost of decoding.
#pragma once

#include "blocks.h"

namespace md {
namespace {

// Hardware prefetchers stop at the edge of each 4 KB page; asking ahead keeps memory busy.
constexpr int kPrefetchBytes = 2048;

template <int Bytes> MD_INLINE void prefetch(const uint8_t* block) {
  MD_UNROLL for (int at = 0; at < Bytes; at += 64) __builtin_prefetch(block + kPrefetchBytes + at);
}

// One token's quantized activations.
struct Token {
  const int8_t* quants;
  const float *scales, *sums, *half_sums;

  Token(const Activations& x, int token) {
    const size_t group = size_t(token) * (x.width / kGroup);
    quants = x.quants + group * kGroup;
    scales = x.scales + group;
    sums = x.sums + group;
    half_sums = x.half_sums + 2 * group;
  }
};

template <class Type> MD_INLINE I16x16 products(const uint8_t* block, int g, const int8_t* x) {
  return pair_products(Type::quants(block, g), load<I8x32>(x + g * kGroup));
}

// Blocks of one group.
template <class Type> requires(Type::kValues == kGroup)
MD_INLINE float dot(const uint8_t* block, int groups, const Token& x) {
  F32x8 sum{};
  float offset = 0;
  for (int g = 0; g < groups; g++, block += Type::kBytes) {
    prefetch<Type::kBytes>(block);
    const Scales s = Type::scales(block);
    sum += to_float(pair_sums(products<Type>(block, 0, x.quants + g * kGroup))) * (s.scale[0] * x.scales[g]);
    if (Type::kBits < 8) offset += s.offset[0][0] * x.sums[g];
  }
  return total(sum) - offset;
}

// Blocks of eight groups. The integer products are folded until each group has one lane, so that a
// block costs one conversion and one multiply-add. Four products of five bits still fit in a word.
template <class Type> requires(Type::kValues == 256 && Type::kSpan == kGroup)
MD_INLINE float dot(const uint8_t* block, int groups, const Token& x) {
  F32x8 sum{}, offset{};
  for (int first = 0; first < groups; first += 8, block += Type::kBytes) {
    prefetch<Type::kBytes>(block);
    I32x8 fours[2];
    MD_UNROLL for (int half = 0; half < 2; half++) {
      I32x8 twos[2];
      MD_UNROLL for (int i = 0; i < 2; i++) {
        const I32x8 a = I32x8(products<Type>(block, 4 * half + 2 * i, x.quants + first * kGroup));
        const I32x8 b = I32x8(products<Type>(block, 4 * half + 2 * i + 1, x.quants + first * kGroup));
        twos[i] = add_words(zip_low(a, b), zip_high(a, b));
      }
      fours[half] = pair_sums(I16x16(add_words(zip2_low(twos[0], twos[1]), zip2_high(twos[0], twos[1]))));
    }
    const I32x8 by_group = low_halves(fours[0], fours[1]) + high_halves(fours[0], fours[1]);
    const Scales s = Type::scales(block);
    sum += to_float(by_group) * (s.scale[0] * load<F32x8>(x.scales + first));
    offset += s.offset[0] * load<F32x8>(x.sums + first);
  }
  return total(sum - offset);
}

// Blocks of sixteen spans: the same, with a lane for each half of a group. Only two products of six
// bits fit in a word, so the second fold is in 32 bits.
template <class Type> requires(Type::kValues == 256 && Type::kSpan == kGroup / 2)
MD_INLINE float dot(const uint8_t* block, int groups, const Token& x) {
  F32x8 sum{}, offset{};
  for (int first = 0; first < groups; first += 8, block += Type::kBytes) {
    prefetch<Type::kBytes>(block);
    const Scales s = Type::scales(block);
    MD_UNROLL for (int half = 0; half < 2; half++) {
      I32x8 twos[2];
      MD_UNROLL for (int i = 0; i < 2; i++) {
        const I32x8 a = I32x8(products<Type>(block, 4 * half + 2 * i, x.quants + first * kGroup));
        const I32x8 b = I32x8(products<Type>(block, 4 * half + 2 * i + 1, x.quants + first * kGroup));
        twos[i] = pair_sums(I16x16(add_words(zip_low(a, b), zip_high(a, b))));
      }
      const I32x8 by_span = zip2_low(twos[0], twos[1]) + zip2_high(twos[0], twos[1]);
      const F32x8 x_scales = F32x8(load_twice(x.scales + first + 4 * half));
      sum += to_float(by_span) * (pick(s.scale[half], I32x8{0, 2, 4, 6, 1, 3, 5, 7}) * x_scales);
      offset += s.offset[half] * load<F32x8>(x.half_sums + 2 * first + 8 * half);
    }
  }
  return total(sum - offset);
}

// A row of floats, of any width, times `Tokens` tokens.
template <class Type, int Tokens>
MD_INLINE void float_dots(const uint8_t* row, int width, const float* x, float* out, size_t stride) {
  F32x8 sums[Tokens][2] = {};
  int at = 0;
  for (; at + 16 <= width; at += 16) {
    prefetch<16 * Type::kBytes>(row + at * Type::kBytes);
    MD_UNROLL for (int i = 0; i < 2; i++) {
      const F32x8 weights = Type::eight(row + (at + 8 * i) * Type::kBytes);
      MD_UNROLL for (int t = 0; t < Tokens; t++) sums[t][i] += weights * load<F32x8>(x + t * width + at + 8 * i);
    }
  }
  MD_UNROLL for (int t = 0; t < Tokens; t++) {
    float sum = total(sums[t][0] + sums[t][1]);
    for (int i = at; i < width; i++) sum += Type::one(row + i * Type::kBytes) * x[t * width + i];
    out[t * stride] = sum;
  }
}

}  // namespace
}  // namespace md
