// The table of inner loops, and the element-wise ones. Compiled once for each value of ISA.
#include "isa.h"

#include "attention.h"
#include "attention_tile.h"
#include "tile.h"

namespace md {
namespace {

void rms_norm(const float* x, const float* weight, int width, float epsilon, float* out) {
  float squares;
  float_dots<F32, 1>(reinterpret_cast<const uint8_t*>(x), width, x, &squares, 0);
  const float scale = 1 / __builtin_sqrtf(squares / width + epsilon);
  for (int i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

void quantize(const Activations& x, int token) {
  const size_t groups = x.width / kGroup;
  for (size_t g = token * groups; g < (token + 1) * groups; g++) {
    F32x8 values[4], magnitudes{}, poison{};
    MD_UNROLL for (int i = 0; i < 4; i++) {
      values[i] = load<F32x8>(x.values + g * kGroup + 8 * i);
      magnitudes = greater(magnitudes, F32x8(I32x8(values[i]) & 0x7fffffff));
      poison += values[i] * 0.0f;  // A NaN or an infinity must reach the logits, where it is noticed.
    }
    const float peak = highest(magnitudes), scale = peak / 127 + total(poison);
    const float inverse = peak > 1e-30f ? 127 / peak : 0;
    I32x8 quants[4];
    MD_UNROLL for (int i = 0; i < 4; i++) quants[i] = nearest(values[i] * inverse);
    store(x.quants + g * kGroup, narrow(quants));
    x.scales[g] = scale;
    x.half_sums[2 * g] = scale * total(to_float(quants[0]) + to_float(quants[1]));
    x.half_sums[2 * g + 1] = scale * total(to_float(quants[2]) + to_float(quants[3]));
    x.sums[g] = x.half_sums[2 * g] + x.half_sums[2 * g + 1];
  }
}

void swiglu(const float* gate, const float* up, int count, float* out) {
  const auto activate = [](F32x8 g, F32x8 u) { return g / (1.0f + exponential(-g)) * u; };
  int i = 0;
  for (; i + 8 <= count; i += 8) store(out + i, activate(load<F32x8>(gate + i), load<F32x8>(up + i)));
  for (; i < count; i++) out[i] = activate(splat(gate[i]), splat(up[i]))[0];
}

void to_halves(const float* x, int count, uint16_t* out) {
  for (int i = 0; i < count; i++) out[i] = float_to_half(x[i]);
}

// With no work between the loads, the hardware's own prefetching is faster than ours.
uint64_t read(const uint8_t* bytes, size_t count) {
  U32x8 sum{};
  for (size_t at = 0; at + 64 <= count; at += 64) {
    sum += load<U32x8>(bytes + at) + load<U32x8>(bytes + at + 32);
  }
  uint64_t all = 0;
  for (int i = 0; i < 8; i++) all += sum[i];
  return all;
}

template <class Type> constexpr Format format(const char* name) {
  return {name, Type::kValues, Type::kBytes, multiply<Type>, dequantize<Type>};
}

constexpr Format kFormats[] = {
    format<F32>("F32"),
    format<F16>("F16"),
    format<BF16>("BF16"),
    format<Nibbles<4, false>>("Q4_0"),
    format<Nibbles<4, true>>("Q4_1"),
    format<Nibbles<5, false>>("Q5_0"),
    format<Nibbles<5, true>>("Q5_1"),
    format<Q8_0>("Q8_0"),
    format<KNibbles<4>>("Q4_K"),
    format<KNibbles<5>>("Q5_K"),
    format<Q6_K>("Q6_K"),
    {},
};

}  // namespace

#define MD_QUOTE(name) #name
#define MD_NAME(name) MD_QUOTE(name)
const Isa ISA = {MD_NAME(ISA), kFormats, rms_norm, quantize, swiglu, to_halves, attend, attend_tile, read};

}  // namespace md
