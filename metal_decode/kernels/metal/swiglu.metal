// out = ACTIVATION(gate . x, up . x), after an RMSNorm if NORM.
// Each simdgroup takes ROWS rows of each matrix, and TOKENS tokens, on the same grid as project.metal.
const uint first = (threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup) * ROWS;
const uint token = threadgroup_position_in_grid.x * TOKENS;
const uint tokens = uint(token_count);
const uint lane = thread_index_in_simdgroup;
if (first >= uint(N_ROWS)) {
  return;
}

MdRows<2 * ROWS> rows;
MD_UNROLL for (int i = 0; i < ROWS; i++) {
  const uint row = min(first + uint(i), uint(N_ROWS - 1));
  rows.at[2 * i] = md_row<TYPE, N_COLS>(gate, row);
  rows.at[2 * i + 1] = md_row<TYPE, N_COLS>(up, row);
}
float sums[TOKENS * 2 * ROWS];
md_matvec<TYPE, N_COLS, 2 * ROWS, TOKENS, NORM, SUBNORMAL>(rows, x, token, tokens - 1, norm, epsilon, lane, sums);

MD_UNROLL for (uint t = 0; t < TOKENS; t++) {
  MD_UNROLL for (uint i = 0; i < ROWS; i++) {
    if (lane == 0 && token + t < tokens && first + i < uint(N_ROWS)) {
      const uint at = 2 * (t * ROWS + i);
      out[size_t(token + t) * N_ROWS + first + i] = md_activate<ACTIVATION>(sums[at], sums[at + 1]);
    }
  }
}
