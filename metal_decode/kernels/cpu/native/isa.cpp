// The table of inner loops, with RMSNorm, activation quantization and the element-wise loops. Compiled once per ISA.
#include "isa.h"

#include "attention.h"
#include "codebooks.h"
#include "floats.h"
#include "gated_delta.h"
#include "kv_store.h"

namespace md {
namespace {

void rms_norm(const float* x, const float* weight, int n_cols, float epsilon, float* out) {
  const float scale = 1 / __builtin_sqrtf(dot(x, x, n_cols) / n_cols + epsilon);
  for (int i = 0; i < n_cols; i++) out[i] = x[i] * scale * weight[i];
}

void quantize(const Activations& x, int token) {
  for (size_t at = 0; at < size_t(x.n_cols); at += kGroup) {
    Q8Activations& panel = x.panels[at / kPanel * x.tokens + token];
    const int g = at % kPanel / kGroup;
    F32xN values[2 * kParts];
    MD_UNROLL for (int i = 0; i < 2 * kParts; i++)
      values[i] = load<F32xN>(x.values + size_t(token) * x.n_cols + at + kLanes * i);
    const float amax = largest_magnitude(values);
    const float scale = amax / 127 + amax * 0;  // A NaN or an infinity must reach the logits, where it is noticed.
    const float inverse = amax > 1e-30f ? 127 / amax : 0;
    I32xN quants[2 * kParts];
    U32xN halves[2] = {};
    MD_UNROLL for (int i = 0; i < 2 * kParts; i++) {
      quants[i] = nearest(values[i] * inverse);
      halves[i / kParts] += U32xN(quants[i]);
    }
    store_i8(panel.quants + g * kGroup, quants);
    panel.scales[g] = scale;
    const uint32_t sums[2] = {reduce<U32x4, kLanes>(&halves[0], kSum), reduce<U32x4, kLanes>(&halves[1], kSum)};
    MD_UNROLL for (int i = 0; i < 2; i++) panel.half_sums[2 * g + i] = scale * int32_t(sums[i]);
    panel.sums[g] = panel.half_sums[2 * g] + panel.half_sums[2 * g + 1];
    panel.sums_times_minus_128[g] = (sums[0] + sums[1]) * -128;
  }
}

// out = f(a, b), a vector at a time. The remainder is padded to a vector, so rounding does not depend on the index.
template <class F> MD_INLINE void map_vectors(const float* a, const float* b, int count, float* out, F f) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, f(load<F32xN>(a + i), b ? load<F32xN>(b + i) : splat(1.0f)));
  if (i == count) return;
  F32xN tail_a{}, tail_b = splat(1.0f);
  for (int j = i; j < count; j++) tail_a[j - i] = a[j], tail_b[j - i] = b ? b[j] : 1;
  const F32xN last = f(tail_a, tail_b);
  for (int j = i; j < count; j++) out[j] = last[j - i];
}

void activate(Activation kind, const float* gate, const float* up, int count, float* out) {
  map_vectors(gate, up, count, out, [kind](F32xN g, F32xN u) {
    F32xN z = g;
    if (kind == Activation::kGelu) z = g * (1.5957691f + 0.07135482f * g * g);  // 1 + tanh(z) is 2 sigmoid(2 z).
    if (kind == Activation::kSigmoid) g = splat(1.0f);
    if (kind == Activation::kSwigluOai) {
      g = min(splat(7.0f), g), z = g * 1.702f;
      u = min(splat(7.0f), max(splat(-7.0f), u)) + 1.0f;
    }
    return g / (1.0f + exp(-z)) * u;
  });
}

void softcap(const float* x, float limit, int count, float* out) {
  map_vectors(x, nullptr, count, out, [limit](F32xN value, F32xN) {
    const F32xN e = exp(value * (-2 / limit));
    return (1.0f - e) / (1.0f + e) * limit + value * 0.0f;  // The last term turns an infinity into a NaN.
  });
}

// Reads as the matrix products do: several streams at once.
uint64_t read(const uint8_t* bytes, size_t count) {
  U32xN sum{};
  const auto add_line = [&](size_t at) MD_LAMBDA {
    MD_UNROLL for (int i = 0; i < kParts; i++) sum += load<U32xN>(bytes + at + i * sizeof sum);
  };
  const size_t stream_bytes = count / (64 * kStreams) * 64;
  for (size_t at = 0; at < stream_bytes; at += 64) {
    MD_UNROLL for (int s = 0; s < kStreams; s++) add_line(at + s * stream_bytes);
  }
  for (size_t at = kStreams * stream_bytes; at + 64 <= count; at += 64) add_line(at);
  uint64_t total = 0;
  for (int i = 0; i < kLanes; i++) total += sum[i];
  return total;
}

template <class Type> constexpr Format format(const char* name) {
  return {name, Type::kValues, Type::kBytes, Type::kCodebookEntries, kStreams,
          Type::pack, Type::multiply, Type::dequantize};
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
    format<CodebookFormat<IQ1_S>>("IQ1_S"),
    format<CodebookFormat<IQ1_M>>("IQ1_M"),
    format<CodebookFormat<SignedEntries<IQ2_XXS>>>("IQ2_XXS"),
    format<CodebookFormat<SignedEntries<IQ2_XS>>>("IQ2_XS"),
    format<CodebookFormat<SignedEntries<IQ2_S>>>("IQ2_S"),
    format<CodebookFormat<SignedEntries<IQ3_XXS>>>("IQ3_XXS"),
    format<CodebookFormat<SignedEntries<IQ3_S>>>("IQ3_S"),
    {},
};

}  // namespace

#define MD_QUOTE(name) #name
#define MD_NAME(name) MD_QUOTE(name)
const Isa ISA = {MD_NAME(ISA), kFormats, rms_norm, quantize, activate, softcap, hadamard, store_kv, attend,
                 gated_delta_update, read};

}  // namespace md
