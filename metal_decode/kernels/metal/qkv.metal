// RMSNorm, the Q, K and V projections (each of its own type), their biases, and RoPE.
// Each simdgroup takes ROWS of the pairs of rows that RoPE rotates together, all from one matrix: Q's
// simdgroups come first, then K's, then V's. The grid is that of project.metal.
// q is (tokens, HEADS, HEAD_DIM), and kv is (2, KV_HEADS, tokens, HEAD_DIM).
const uint HEAD_PAIRS = HEAD_DIM / 2;
const uint Q_GROUPS = (HEADS * HEAD_PAIRS + ROWS - 1) / ROWS;
const uint KV_GROUPS = (KV_HEADS * HEAD_PAIRS + ROWS - 1) / ROWS;
const uint STEP = NEOX ? 1 : 2;  // From one pair's first element to the next pair's.
const uint PARTNER = NEOX ? HEAD_PAIRS : 1;  // From a pair's first element to its second.

const uint group = threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup;
const uint token = threadgroup_position_in_grid.x * TOKENS;
const uint tokens = uint(token_count);
const uint lane = thread_index_in_simdgroup;
if (group >= Q_GROUPS + 2 * KV_GROUPS) {
  return;
}
const uint which = group < Q_GROUPS ? 0 : 1 + (group - Q_GROUPS) / KV_GROUPS;  // Q, K or V.
const uint first = (which == 0 ? group : (group - Q_GROUPS) % KV_GROUPS) * ROWS;
const uint pair_count = (which == 0 ? HEADS : KV_HEADS) * HEAD_PAIRS;

MdRows<2 * ROWS> rows;
MD_UNROLL for (uint i = 0; i < 2 * ROWS; i++) {
  const uint pair = min(first + i / 2, pair_count - 1);
  const uint row = pair / HEAD_PAIRS * HEAD_DIM + pair % HEAD_PAIRS * STEP + i % 2 * PARTNER;
  rows.at[i] = which == 0 ? md_row<Q_TYPE, N_COLS>(q_weights, row)
      : which == 1        ? md_row<K_TYPE, N_COLS>(k_weights, row)
                          : md_row<V_TYPE, N_COLS>(v_weights, row);
}
const device float* own_norm = NORM == MD_SPLIT_NORM ? norm + which : norm;
// Matrices of one type share one copy of the loop.
float sums[TOKENS * 2 * ROWS];
if (K_TYPE != Q_TYPE && which == 1) {
  md_matvec<K_TYPE, N_COLS, 2 * ROWS, TOKENS, NORM, SUBNORMAL>(rows, x, token, tokens - 1, own_norm, epsilon, lane, sums);
} else if (V_TYPE != Q_TYPE && which == 2) {
  md_matvec<V_TYPE, N_COLS, 2 * ROWS, TOKENS, NORM, SUBNORMAL>(rows, x, token, tokens - 1, own_norm, epsilon, lane, sums);
} else {
  md_matvec<Q_TYPE, N_COLS, 2 * ROWS, TOKENS, NORM, SUBNORMAL>(rows, x, token, tokens - 1, own_norm, epsilon, lane, sums);
}

MD_UNROLL for (uint t = 0; t < TOKENS; t++) {
  MD_UNROLL for (uint i = 0; i < ROWS; i++) {
    if (lane == 0 && token + t < tokens && first + i < pair_count) {
      const uint head = (first + i) / HEAD_PAIRS + (which == 2 ? KV_HEADS : 0);  // Within q, or within kv.
      const uint pair = (first + i) % HEAD_PAIRS;
      const uint bias_at = (head + (which == 0 ? 0 : HEADS)) * HEAD_DIM + pair * STEP;
      const uint at = 2 * (t * ROWS + i);
      const float a = HAS_BIAS ? sums[at] + bias[bias_at] : sums[at];
      const float b = HAS_BIAS ? sums[at + 1] + bias[bias_at + PARTNER] : sums[at + 1];
      const float cosine = which == 2 ? 1.0f : rotation[(token + t) * HEAD_PAIRS + pair];
      const float sine = which == 2 ? 0.0f : rotation[(tokens + token + t) * HEAD_PAIRS + pair];
      const uint out_row = which == 0 ? (token + t) * HEADS + head : head * tokens + token + t;
      device OUT* dst = (which == 0 ? q : kv) + out_row * HEAD_DIM + pair * STEP;
      dst[0] = OUT(metal::fma(a, cosine, -b * sine));
      dst[PARTNER] = OUT(metal::fma(a, sine, b * cosine));
    }
  }
}
