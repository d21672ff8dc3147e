// The end of a Gated DeltaNet: out = rmsnorm(heads) * silu(gate). A simdgroup takes one head of one token.
// `rows` has each token's projections, as in ssm_conv.metal.
const uint lane = thread_position_in_grid.x;
const uint head = thread_position_in_grid.y;
const uint token = thread_position_in_grid.z;
const uint CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_DIM;
const uint STRIDE = CHANNELS + VALUE_HEADS * (HEAD_DIM + 2);
const uint first = (token * VALUE_HEADS + head) * HEAD_DIM;

float squares = 0.0f;
for (uint i = lane; i < uint(HEAD_DIM); i += 32) {
  squares = metal::fma(heads[first + i], heads[first + i], squares);
}
const float inverse_rms = metal::precise::rsqrt(simd_sum(squares) / float(HEAD_DIM) + epsilon);
for (uint i = lane; i < uint(HEAD_DIM); i += 32) {
  const float gate = rows[token * STRIDE + CHANNELS + head * HEAD_DIM + i];
  out[first + i] = heads[first + i] * inverse_rms * norm[i] * md_times_sigmoid(gate, gate);
}
