// QK-norm (an RMSNorm of each head), then NeoX-style RoPE on the head's first 2 * PAIRS elements.
// A simdgroup takes one head of one token. V gets no RoPE, and gets an unweighted RMSNorm only if NORM_VALUES.
// `rows` has each token's STRIDE projections: Q, K, and from V_START on, V. Some layers have no V, and use K for it.
// out has Q as (tokens, HEADS, HEAD_DIM), and then K and V as (2, KV_HEADS, tokens, HEAD_DIM).
// A layer that shares a KV cache launches only Q's heads.
const uint lane = thread_position_in_grid.x;
const uint head = thread_position_in_grid.y;
const uint token = thread_position_in_grid.z;
const uint tokens = uint(token_count);
const uint which = head < uint(HEADS) ? 0 : 1 + (head - HEADS) / KV_HEADS;
const uint start = which < 2 ? head * HEAD_DIM : V_START + (head - HEADS - KV_HEADS) * HEAD_DIM;
const device float* src = rows + token * STRIDE + start;
const device float* norm_weights = which == 0 ? q_norm : k_norm;

float squares = 0.0f;
for (uint i = lane; i < uint(HEAD_DIM); i += 32) {
  squares = metal::fma(src[i], src[i], squares);
}
const float inverse_rms = metal::precise::rsqrt(simd_sum(squares) / float(HEAD_DIM) + epsilon);
const float scale = (which < 2 || NORM_VALUES) ? inverse_rms : 1.0f;

for (uint i = lane; i < uint(HEAD_DIM); i += 32) {
  float value = src[i] * scale * (which < 2 ? norm_weights[i] : 1.0f);
  if (which < 2 && i < uint(2 * PAIRS)) {
    const uint partner = (i + PAIRS) % (2 * PAIRS);
    const float other = src[partner] * scale * norm_weights[partner];
    const float cosine = rotation[token * PAIRS + i % PAIRS];
    const float sine = rotation[(tokens + token) * PAIRS + i % PAIRS];
    value = metal::fma(value, cosine, (i < uint(PAIRS) ? -other : other) * sine);
  }
  out[(which == 0 ? token * HEADS + head : head * tokens + token) * HEAD_DIM + i] = OUT(value);
}
