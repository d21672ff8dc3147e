// From projections to what attention takes: each head's norm, and RoPE on the halves of its first 2 PAIRS elements.
// A simdgroup takes one head of one token. Values have no RoPE, and a norm without weights only if NORM_VALUES.
// out is (heads, tokens, HEAD_DIM): those of Q, then of K, then of V. The grid may end after Q's.
const uint lane = thread_position_in_grid.x;
const uint head = thread_position_in_grid.y;
const uint token = thread_position_in_grid.z;
const uint tokens = uint(token_count);
const uint which = head < uint(HEADS) ? 0 : 1 + (head - HEADS) / KV_HEADS;
const uint kv_at = (token * KV_HEADS + (head - HEADS) % KV_HEADS) * HEAD_DIM;
const device float* from = which == 0 ? q + (token * HEADS + head) * HEAD_DIM : which == 1 ? k + kv_at : v + kv_at;
const device float* gains = which == 0 ? q_norm : k_norm;

float squares = 0.0f;
for (uint i = lane; i < uint(HEAD_DIM); i += 32) {
  squares = metal::fma(from[i], from[i], squares);
}
const float inverse = metal::precise::rsqrt(simd_sum(squares) / float(HEAD_DIM) + epsilon);
const float scale = (which < 2 || NORM_VALUES) ? inverse : 1.0f;

for (uint i = lane; i < uint(HEAD_DIM); i += 32) {
  float value = from[i] * scale * (which < 2 ? gains[i] : 1.0f);
  if (which < 2 && i < uint(2 * PAIRS)) {
    const uint partner = (i + PAIRS) % (2 * PAIRS);
    const float other = from[partner] * scale * gains[partner];
    const float cosine = rotation[token * PAIRS + i % PAIRS];
    const float sine = rotation[(tokens + token) * PAIRS + i % PAIRS];
    value = metal::fma(value, cosine, (i < uint(PAIRS) ? -other : other) * sine);
  }
  out[(head * tokens + token) * HEAD_DIM + i] = OUT(value);
}
