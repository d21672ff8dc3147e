// The exponent is capped, so that the exponential cannot overflow.
inline float md_times_sigmoid(float x, float z) {
  return x / (1.0f + metal::exp(min(-z, 80.0f)));
}

// KIND indexes `Activation` in formats/layers.py: silu, gelu, swiglu_oai. For GELU, 1 + tanh(z) is 2 sigmoid(2 z).
template <int KIND>
inline float md_activate(float gate, float up) {
  if (KIND == 2) {
    const float capped_gate = min(gate, 7.0f);
    return md_times_sigmoid(capped_gate, 1.702f * capped_gate) * (max(min(up, 7.0f), -7.0f) + 1.0f);
  }
  return md_times_sigmoid(gate, KIND == 1 ? gate * metal::fma(0.07135482f * gate, gate, 1.5957691f) : gate) * up;
}
