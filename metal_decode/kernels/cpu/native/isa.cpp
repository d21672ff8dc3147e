// The table of inner loops, with RMSNorm, activation quantization and the element-wise loops. Compiled once per ISA.
#include "isa.h"

#include "attention.h"
#include "gated_delta.h"
#include "floats.h"
#include "qmatmul.h"

namespace md {
namespace {

void rms_norm(const float* x, const float* weight, int n_cols, float epsilon, float* out) {
  float squares;
  dots<F32, 1>(reinterpret_cast<const uint8_t*>(x), n_cols, x, &squares);
  const float scale = 1 / __builtin_sqrtf(squares / n_cols + epsilon);
  for (int i = 0; i < n_cols; i++) out[i] = x[i] * scale * weight[i];
}

void quantize(const Activations& x, int token) {
  for (size_t at = 0; at < size_t(x.n_cols); at += kGroup) {
    Q8Activations& panel = x.panels[at / kPanel * x.tokens + token];
    const int g = at % kPanel / kGroup;
    F32x8 values[4], magnitudes{}, non_finite{};
    MD_UNROLL for (int i = 0; i < 4; i++) {
      values[i] = load<F32x8>(x.values + size_t(token) * x.n_cols + at + 8 * i);
      magnitudes = max(magnitudes, F32x8(I32x8(values[i]) & 0x7fffffff));
      non_finite += values[i] * 0.0f;  // A NaN or an infinity must reach the logits, where it is noticed.
    }
    const float amax = reduce_max(magnitudes), scale = amax / 127 + reduce_sum(non_finite);
    const float inverse = amax > 1e-30f ? 127 / amax : 0;
    I32x8 quants[4];
    MD_UNROLL for (int i = 0; i < 4; i++) quants[i] = nearest(values[i] * inverse);
    store(panel.quants + g * kGroup, narrow(quants));
    panel.scales[g] = scale;
    panel.half_sums[2 * g] = scale * reduce_sum(to_float(quants[0]) + to_float(quants[1]));
    panel.half_sums[2 * g + 1] = scale * reduce_sum(to_float(quants[2]) + to_float(quants[3]));
    panel.sums[g] = panel.half_sums[2 * g] + panel.half_sums[2 * g + 1];
  }
}

// out = f(a, b), eight values at a time. The remainder is padded to eight, so rounding does not depend on the index.
template <class F> MD_INLINE void map_vectors(const float* a, const float* b, int count, float* out, F f) {
  int i = 0;
  for (; i + 8 <= count; i += 8) store(out + i, f(load<F32x8>(a + i), b ? load<F32x8>(b + i) : splat(1)));
  if (i == count) return;
  F32x8 tail_a{}, tail_b = splat(1);
  for (int j = i; j < count; j++) tail_a[j - i] = a[j], tail_b[j - i] = b ? b[j] : 1;
  const F32x8 last = f(tail_a, tail_b);
  for (int j = i; j < count; j++) out[j] = last[j - i];
}

void activate(Activation kind, const float* gate, const float* up, int count, float* out) {
  map_vectors(gate, up, count, out, [kind](F32x8 g, F32x8 u) {
    F32x8 z = g;
    if (kind == Activation::kGelu) z = g * (1.5957691f + 0.07135482f * g * g);  // 1 + tanh(z) is 2 sigmoid(2 z).
    if (kind == Activation::kSigmoid) g = splat(1);
    if (kind == Activation::kSwigluOai) {
      g = min(splat(7), g), z = g * 1.702f;
      u = min(splat(7), max(splat(-7), u)) + 1.0f;
    }
    return g / (1.0f + exp(-z)) * u;
  });
}

void softcap(const float* x, float limit, int count, float* out) {
  map_vectors(x, nullptr, count, out, [limit](F32x8 value, F32x8) {
    const F32x8 e = exp(value * (-2 / limit));
    return (1.0f - e) / (1.0f + e) * limit + value * 0.0f;  // The last term turns an infinity into a NaN.
  });
}

void store_f16(const float* x, int count, uint16_t* out, int stride) {
  for (int i = 0; i < count; i++) out[i * stride] = float_to_half(x[i]);
}

// With no work between the loads, hardware prefetching is faster than software prefetching.
uint64_t read(const uint8_t* bytes, size_t count) {
  U32x8 sum{};
  for (size_t at = 0; at + 64 <= count; at += 64) sum += load<U32x8>(bytes + at) + load<U32x8>(bytes + at + 32);
  uint64_t total = 0;
  for (int i = 0; i < 8; i++) total += sum[i];
  return total;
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
    format<StripFormat<IQ4_NL>>("IQ4_NL"),
    format<StripFormat<IQ4_XS>>("IQ4_XS"),
    format<StripFormat<MXFP4>>("MXFP4"),
    format<StripFormat<Q2_K>>("Q2_K"),
    format<StripFormat<Q3_K>>("Q3_K"),
    format<StripFormat<KNibbles<4>>>("Q4_K"),
    format<StripFormat<KNibbles<5>>>("Q5_K"),
    format<StripFormat<Q6_K>>("Q6_K"),
    {},
};

}  // namespace

#define MD_QUOTE(name) #name
#define MD_NAME(name) MD_QUOTE(name)
const Isa ISA = {MD_NAME(ISA), kFormats, rms_norm, quantize, activate, softcap, store_f16, attend, gated_delta_update,
                 read};

}  // namespace md
