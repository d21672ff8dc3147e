// The Gated DeltaNet recurrence, on the outputs of ssm_conv.metal. The state matrices are (heads, columns, rows).
// A simdgroup keeps one column of one head's state in its lanes for all the tokens, so the result is batch-invariant.
const uint lane = thread_position_in_grid.x;
const uint column = thread_position_in_grid.y;
const uint head = thread_position_in_grid.z;
const uint CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_DIM;
const uint value_index = head * HEAD_DIM + column;

float cells[(HEAD_DIM + 31) / 32];
MD_UNROLL for (uint j = 0; j < (HEAD_DIM + 31) / 32; j++) {
  cells[j] = lane + 32 * j < uint(HEAD_DIM) ? before[value_index * HEAD_DIM + lane + 32 * j] : 0.0f;
}

for (uint token = 0; token < uint(token_count); token++) {
  const device float* q = conv_out + token * CHANNELS + head % KEY_HEADS * HEAD_DIM;
  const float decay = decay_and_beta[2 * (token * VALUE_HEADS + head)];
  const float beta = decay_and_beta[2 * (token * VALUE_HEADS + head) + 1];
  float keys[(HEAD_DIM + 31) / 32];
  float recalled = 0.0f;
  MD_UNROLL for (uint j = 0; j < (HEAD_DIM + 31) / 32; j++) {
    keys[j] = lane + 32 * j < uint(HEAD_DIM) ? q[KEY_HEADS * HEAD_DIM + lane + 32 * j] : 0.0f;
    cells[j] *= decay;
    recalled = metal::fma(cells[j], keys[j], recalled);
  }
  const float delta = (conv_out[token * CHANNELS + 2 * KEY_HEADS * HEAD_DIM + value_index] - simd_sum(recalled)) * beta;
  float sum = 0.0f;
  MD_UNROLL for (uint j = 0; j < (HEAD_DIM + 31) / 32; j++) {
    cells[j] = metal::fma(keys[j], delta, cells[j]);
    sum = metal::fma(cells[j], q[min(lane + 32 * j, uint(HEAD_DIM - 1))], sum);
  }
  sum = simd_sum(sum);
  if (lane == 0) {
    out[token * VALUE_HEADS * HEAD_DIM + value_index] = sum;
  }
}

MD_UNROLL for (uint j = 0; j < (HEAD_DIM + 31) / 32; j++) {
  if (lane + 32 * j < uint(HEAD_DIM)) {
    after[value_index * HEAD_DIM + lane + 32 * j] = cells[j];
  }
}
