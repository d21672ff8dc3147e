// A delta net's recurrence, on what convolve.metal made. A simdgroup keeps one column of one head's matrix in its
// lanes for all the tokens, so a token gets the same bits in any pass. The matrices lie as (heads, columns, rows).
const uint lane = thread_position_in_grid.x;
const uint column = thread_position_in_grid.y;
const uint head = thread_position_in_grid.z;
const uint CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * SIZE;
const uint own = head * SIZE + column;

float cells[(SIZE + 31) / 32];
MD_UNROLL for (uint j = 0; j < (SIZE + 31) / 32; j++) {
  cells[j] = lane + 32 * j < uint(SIZE) ? before[own * SIZE + lane + 32 * j] : 0.0f;
}

for (uint token = 0; token < uint(token_count); token++) {
  const device float* q = mixed + token * CHANNELS + head % KEY_HEADS * SIZE;
  const float decay = steps[2 * (token * VALUE_HEADS + head)];
  const float beta = steps[2 * (token * VALUE_HEADS + head) + 1];
  float keys[(SIZE + 31) / 32];
  float recalled = 0.0f;
  MD_UNROLL for (uint j = 0; j < (SIZE + 31) / 32; j++) {
    keys[j] = lane + 32 * j < uint(SIZE) ? q[KEY_HEADS * SIZE + lane + 32 * j] : 0.0f;
    cells[j] *= decay;
    recalled = metal::fma(cells[j], keys[j], recalled);
  }
  const float change = (mixed[token * CHANNELS + 2 * KEY_HEADS * SIZE + own] - simd_sum(recalled)) * beta;
  float sum = 0.0f;
  MD_UNROLL for (uint j = 0; j < (SIZE + 31) / 32; j++) {
    cells[j] = metal::fma(keys[j], change, cells[j]);
    sum = metal::fma(cells[j], q[min(lane + 32 * j, uint(SIZE - 1))], sum);
  }
  sum = simd_sum(sum);
  if (lane == 0) {
    found[token * VALUE_HEADS * SIZE + own] = sum;
  }
}

MD_UNROLL for (uint j = 0; j < (SIZE + 31) / 32; j++) {
  if (lane + 32 * j < uint(SIZE)) {
    after[own * SIZE + lane + 32 * j] = cells[j];
  }
}
