// The table of inner loops, and the element-wise ones. Compiled once for each value of ISA.
#include "isa.h"

#include "attention.h"
#include "floats.h"
#include "strip.h"

namespace md {
namespace {

void rms_norm(const float* x, const float* weight, int width, float epsilon, float* out) {
  float squares;
  dots<F32, 1>(reinterpret_cast<const uint8_t*>(x), width, x, &squares);
  const float scale = 1 / __builtin_sqrtf(squares / width + epsilon);
  for (int i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

void quantize(const Activations& x, int token) {
  for (size_t at = 0; at < size_t(x.width); at += kGroup) {
    Panel& panel = x.panels[at / kPanel * x.tokens + token];
    const int g = at % kPanel / kGroup;
    F32x8 values[4], magnitudes{}, poison{};
    MD_UNROLL for (int i = 0; i < 4; i++) {
      values[i] = load<F32x8>(x.values + size_t(token) * x.width + at + 8 * i);
      magnitudes = greater(magnitudes, F32x8(I32x8(values[i]) & 0x7fffffff));
      poison += values[i] * 0.0f;  // A NaN or an infinity must reach the logits, where it is noticed.
    }
    const float peak = highest(magnitudes), scale = peak / 127 + total(poison);
    const float inverse = peak > 1e-30f ? 127 / peak : 0;
    I32x8 quants[4];
    MD_UNROLL for (int i = 0; i < 4; i++) quants[i] = nearest(values[i] * inverse);
    store(panel.quants + g * kGroup, narrow(quants));
    panel.scales[g] = scale;
    panel.half_sums[2 * g] = scale * total(to_float(quants[0]) + to_float(quants[1]));
    panel.half_sums[2 * g + 1] = scale * total(to_float(quants[2]) + to_float(quants[3]));
    panel.sums[g] = panel.half_sums[2 * g] + panel.half_sums[2 * g + 1];
  }
}

void swiglu(const float* gate, const float* up, int count, float* out) {
  for (int i = 0; i < count; i += 8) {
    const F32x8 g = load<F32x8>(gate + i);
    store(out + i, g / (1.0f + exponential(-g)) * load<F32x8>(up + i));
  }
}

void to_halves(const float* x, int count, uint16_t* out, int stride) {
  for (int i = 0; i < count; i++) out[i * stride] = float_to_half(x[i]);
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
  return {name, Type::kValues, Type::kBytes, Type::pack, Type::multiply, Type::dequantize};
}

constexpr Format kFormats[] = {
    format<FloatFormat<F32>>("F32"),
    format<FloatFormat<F16>>("F16"),
    format<FloatFormat<BF16>>("BF16"),
    format<StripFormat<Nibbles<4, false>>>("Q4_0"),
    format<StripFormat<Nibbles<4, true>>>("Q4_1"),
    format<StripFormat<Nibbles<5, false>>>("Q5_0"),
    format<StripFormat<Nibbles<5, true>>>("Q5_1"),
    format<StripFormat<Q8_0>>("Q8_0"),
    format<StripFormat<KNibbles<4>>>("Q4_K"),
    format<StripFormat<KNibbles<5>>>("Q5_K"),
    format<StripFormat<Q6_K>>("Q6_K"),
    {},
};

}  // namespace

#define MD_QUOTE(name) #name
#define MD_NAME(name) MD_QUOTE(name)
const Isa ISA = {MD_NAME(ISA), kFormats, rms_norm, quantize, swiglu, to_halves, attend, read};

}  // namespace md
