// Prepares the inputs of gated_delta.metal: the causal convolution and SiLU, with queries and keys scaled to length 1,
// and each value head's decay and beta. `tail` and `next_tail` hold the convolution's latest inputs, before and after.
// A simdgroup takes one head of one token. `rows` has each token's projections: QKV, gate, beta and alpha.
const uint lane = thread_position_in_grid.x;
const uint head = thread_position_in_grid.y;
const uint token = thread_position_in_grid.z;
const uint CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_DIM;
const uint STRIDE = CHANNELS + VALUE_HEADS * (HEAD_DIM + 2);
const uint HISTORY = CONV_KERNEL - 1;

float values[(HEAD_DIM + 31) / 32];
float squares = 0.0f;
MD_UNROLL for (uint j = 0; j < (HEAD_DIM + 31) / 32; j++) {
  const uint channel = head * HEAD_DIM + min(lane + 32 * j, uint(HEAD_DIM - 1));
  float sum = 0.0f;
  MD_UNROLL for (uint tap = 0; tap < CONV_KERNEL; tap++) {
    const uint at = token + tap;
    const float conv_in = at < HISTORY ? tail[at * CHANNELS + channel] : rows[(at - HISTORY) * STRIDE + channel];
    sum = metal::fma(conv_in, convolution[channel * CONV_KERNEL + tap], sum);
  }
  values[j] = lane + 32 * j < uint(HEAD_DIM) ? md_times_sigmoid(sum, sum) : 0.0f;
  squares = metal::fma(values[j], values[j], squares);
}
const float inv_length = metal::precise::rsqrt(simd_sum(squares) + epsilon);
const float query_scale = metal::precise::rsqrt(float(HEAD_DIM));
const float scale = head < uint(KEY_HEADS) ? inv_length * query_scale : head < uint(2 * KEY_HEADS) ? inv_length : 1.0f;

MD_UNROLL for (uint j = 0; j < (HEAD_DIM + 31) / 32; j++) {
  const uint channel = head * HEAD_DIM + lane + 32 * j;
  if (lane + 32 * j < uint(HEAD_DIM)) {
    conv_out[token * CHANNELS + channel] = values[j] * scale;
    for (uint i = 0; token == 0 && i < HISTORY; i++) {
      const uint at = uint(token_count) + i;
      next_tail[i * CHANNELS + channel] =
          at < HISTORY ? tail[at * CHANNELS + channel] : rows[(at - HISTORY) * STRIDE + channel];
    }
  }
}

if (lane == 0 && head < uint(VALUE_HEADS)) {
  const uint at = token * STRIDE + CHANNELS + VALUE_HEADS * HEAD_DIM + head;
  const float alpha = rows[at + VALUE_HEADS] + dt_bias[head];
  const float softplus = max(alpha, 0.0f) + metal::precise::log(1.0f + metal::precise::exp(min(alpha, -alpha)));
  decay_and_beta[2 * (token * VALUE_HEADS + head)] = metal::precise::exp(ssm_a[head] * softplus);
  decay_and_beta[2 * (token * VALUE_HEADS + head) + 1] = md_times_sigmoid(1.0f, rows[at]);
}
