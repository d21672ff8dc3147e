// out = weights . x, after an RMSNorm if NORM, plus a residual if ADD_RESIDUAL.
// Each simdgroup takes ROWS of the N_ROWS rows, and TOKENS tokens. Tokens lie along the grid's x, so that threadgroups
// which read the same weights run together. Rows past the end are clamped to the last row, and are not written.
// With a split norm, MATRIX is this matrix's index among those that share the input. Otherwise it is 0.
const uint first = (threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup) * ROWS;
const uint token = threadgroup_position_in_grid.x * TOKENS;
const uint tokens = uint(token_count);
const uint lane = thread_index_in_simdgroup;
if (first >= uint(N_ROWS)) {
  return;
}

MdRows<ROWS> rows;
MD_UNROLL for (int i = 0; i < ROWS; i++) {
  rows.at[i] = md_row<TYPE, N_COLS>(weights, min(first + uint(i), uint(N_ROWS - 1)));
}
float sums[TOKENS * ROWS];
md_matvec<TYPE, N_COLS, ROWS, TOKENS, NORM, SUBNORMAL>(rows, x, token, tokens - 1, norm + MATRIX, epsilon, lane, sums);

MD_UNROLL for (uint t = 0; t < TOKENS; t++) {
  MD_UNROLL for (uint i = 0; i < ROWS; i++) {
    if (lane == 0 && token + t < tokens && first + i < uint(N_ROWS)) {
      const size_t at = size_t(token + t) * N_ROWS + first + i;
      out[at] = ADD_RESIDUAL ? residual[at] + sums[t * ROWS + i] : sums[t * ROWS + i];
    }
  }
}
