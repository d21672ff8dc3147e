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

// A dot product is accumulated in 16 lanes, of which lane i takes every 16th column from column i on.
using LaneSums = F32xN[kParts];

// Accumulates columns [from, to) of `Rows` rows, which are `row_stride` bytes apart, times `Tokens` tokens.
template <class Type, int PrefetchDistance = 0, int Rows, int Tokens>
MD_INLINE void add_columns(const uint8_t* rows, size_t row_stride, const float* x, size_t n_cols, size_t from,
                           size_t to, LaneSums (&totals)[Rows][Tokens]) {
  LaneSums sums[Rows][Tokens];
  const auto each = [](auto body) MD_LAMBDA {
    MD_UNROLL for (int i = 0; i < Rows * Tokens; i++) {
      MD_UNROLL for (int h = 0; h < kParts; h++) body(i / Tokens, i % Tokens, h);
    }
  };
  each([&](int r, int t, int h) MD_LAMBDA { sums[r][t][h] = from ? totals[r][t][h] : F32xN{}; });
  for (size_t at = from; at < to; at += 16) {
    if constexpr (PrefetchDistance > 0) {
      MD_UNROLL for (int r = 0; r < Rows; r++)
        prefetch<64>(rows + r * row_stride, at * Type::kBytes + PrefetchDistance);
    }
    MD_UNROLL for (int h = 0; h < kParts; h++) {
      F32xN weights[Rows];
      MD_UNROLL for (int r = 0; r < Rows; r++)
        weights[r] = Type::load_vector(rows + r * row_stride + (at + h * kLanes) * Type::kBytes);
      MD_UNROLL for (int t = 0; t < Tokens; t++) {
        F32xN values = load<F32xN>(x + t * n_cols + at + h * kLanes);
        if (Rows > 1) pin(values);
        MD_UNROLL for (int r = 0; r < Rows; r++) sums[r][t][h] = multiply_add(weights[r], values, sums[r][t][h]);
      }
    }
  }
  each([&](int r, int t, int h) MD_LAMBDA { totals[r][t][h] = sums[r][t][h]; });
}

// Adds up the lanes, and then the columns past the last multiple of 16.
template <class Type> MD_INLINE float finish_dot(const LaneSums& sums, const uint8_t* row, const float* x, int n_cols) {
  float sum = reduce<F32x4, 16>(sums, kSum);
  for (int i = n_cols / 16 * 16; i < n_cols; i++) sum += Type::load1(row + i * Type::kBytes) * x[i];
  return sum;
}

MD_INLINE float dot(const float* a, const float* b, int count) {
  const uint8_t* row = reinterpret_cast<const uint8_t*>(a);
  LaneSums sums[1][1];
  add_columns<F32>(row, 0, b, count, 0, count / 16 * 16, sums);
  return finish_dot<F32>(sums[0][0], row, b, count);
}

template <class Type> struct FloatFormat {
  static constexpr int kValues = 1, kBytes = Type::kBytes, kCodebookEntries = 0;

  static void pack(const uint8_t* rows, int count, int n_cols, uint8_t* strip) {
    memcpy(strip, rows, size_t(count) * n_cols * kBytes);
  }

  // Multiplies one strip by `Tokens` tokens. It reads several rows at once, far enough apart to be separate streams.
  // With `IsBlocked`, the strip is in the cache, and all its rows take turns on a few columns that stay in L1.
  template <int Tokens, bool IsBlocked>
  MD_NOINLINE static void multiply_strip(const uint8_t* strip, int n_cols, const float* x, float* out) {
    constexpr int kMaxRows = 4;  // The rows share each load of the activations.
    constexpr int kRows = vectors_for(Tokens * kParts, kMaxRows), kApart = kStripRows / kRows;
    constexpr int kAhead = IsBlocked ? 0 : kPrefetchDistance;
    const size_t row_bytes = size_t(n_cols) * kBytes, end = n_cols / 16 * 16, step = IsBlocked ? 2 * kPanel : end;
    LaneSums sums[kApart][kRows][Tokens];
    size_t from = 0;
    do {
      const size_t to = min(from + step, end);
      for (int r = 0; r < kApart; r++)
        add_columns<Type, kAhead>(strip + r * row_bytes, kApart * row_bytes, x, n_cols, from, to, sums[r]);
    } while ((from += step) < end);
    for (int r = 0; r < kStripRows; r++) {
      for (int t = 0; t < Tokens; t++) {
        const LaneSums& lanes = sums[r % kApart][r / kApart][t];
        out[t * kStripRows + r] = finish_dot<Type>(lanes, strip + r * row_bytes, x + size_t(t) * n_cols, n_cols);
      }
    }
  }

  static void multiply(Strips strips, const Activations& x, float* out) {
    constexpr int kTokens = kParts == 1 ? 6 : 3;
    const int first_count = (x.tokens - 1) % kTokens + 1;  // These tokens bring the strip into the cache.
    for (int s = 0; s < strips.count; s++, strips.first += strips.stride, out += x.tokens * kStripRows) {
      with_count<kTokens>(first_count, [&]<int Tokens> {
        multiply_strip<Tokens, false>(strips.first, x.n_cols, x.values, out);
      });
      for (size_t t = first_count; t < size_t(x.tokens); t += kTokens)
        multiply_strip<kTokens, true>(strips.first, x.n_cols, x.values + t * x.n_cols, out + t * kStripRows);
    }
  }

  static void dequantize(Strips strip, int row, int n_cols, float* out) {
    for (int at = 0; at < n_cols; at++) out[at] = Type::load1(strip.first + (size_t(row) * n_cols + at) * kBytes);
  }
};

}  // namespace
}  // namespace md
