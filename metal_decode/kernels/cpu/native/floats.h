// F32, F16 and BF16 matrices. Their strips hold the file's rows unchanged.
#pragma once

#include "isa.h"
#include "simd.h"

namespace md {
namespace {

struct F32 {
  static constexpr int kBytes = 4;
  MD_INLINE F32xN load_vector(const uint8_t* p) { return load<F32xN>(p); }
  MD_INLINE float load1(const uint8_t* p) { return load<float>(p); }
};

struct F16 {
  static constexpr int kBytes = 2;
  MD_INLINE F32xN load_vector(const uint8_t* p) { return load_f16(p); }
  MD_INLINE float load1(const uint8_t* p) { return half_to_float(load<uint16_t>(p)); }
};

struct BF16 {
  static constexpr int kBytes = 2;
  MD_INLINE F32xN load_vector(const uint8_t* p) { return F32xN(U32xN(widen_u16(p)) << 16); }
  MD_INLINE float load1(const uint8_t* p) { return __builtin_bit_cast(float, uint32_t(load<uint16_t>(p)) << 16); }
};

// The dot products of one row, of any length, with `Tokens` tokens.
template <class Type, int Tokens> MD_INLINE void dots(const uint8_t* row, int n_cols, const float* x, float* out) {
  F32xN sums[Tokens][kParts] = {};
  int at = 0;
  for (; at + 16 <= n_cols; at += 16) {
    __builtin_prefetch(row + at * Type::kBytes + 2048);  // Hardware prefetchers stop at the edge of each 4 KB page.
    MD_UNROLL for (int i = 0; i < kParts; i++) {
      const F32xN weights = Type::load_vector(row + (at + kLanes * i) * Type::kBytes);
      MD_UNROLL for (int t = 0; t < Tokens; t++) {
        sums[t][i] = multiply_add(weights, load<F32xN>(x + t * n_cols + at + kLanes * i), sums[t][i]);
      }
    }
  }
  MD_UNROLL for (int t = 0; t < Tokens; t++) {
    float sum = reduce<F32x4, 16>(sums[t], kSum);
    for (int i = at; i < n_cols; i++) sum += Type::load1(row + i * Type::kBytes) * x[t * n_cols + i];
    out[t * kStripRows] = sum;
  }
}

template <class Type> struct FloatFormat {
  static constexpr int kValues = 1, kBytes = Type::kBytes;

  static void pack(const uint8_t* rows, int count, int n_cols, uint8_t* strip) {
    memcpy(strip, rows, size_t(count) * n_cols * kBytes);
  }

  template <int Tokens> static void tile(const uint8_t* strip, int n_cols, const float* x, float* out) {
    for (size_t r = 0; r < kStripRows; r++) dots<Type, Tokens>(strip + r * n_cols * kBytes, n_cols, x, out + r);
  }

  static void multiply(Strips strips, const Activations& x, float* out) {
    for (int s = 0; s < strips.count; s++, out += x.tokens * kStripRows)
    for (int t = 0; t < x.tokens; t += 4) {
      with_count<4>(x.tokens - t, [&]<int Tokens> {
        tile<Tokens>(strips.first + s * strips.stride, x.n_cols, x.values + size_t(t) * x.n_cols, out + t * kStripRows);
      });
    }
  }

  static void dequantize(const uint8_t* strip, int row, int n_cols, float* out) {
    for (int at = 0; at < n_cols; at++) out[at] = Type::load1(strip + (size_t(row) * n_cols + at) * kBytes);
  }
};

}  // namespace
}  // namespace md
