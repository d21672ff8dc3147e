// project.metal for up to four matrices A to D that read one input, each of its own type. It concatenates their outputs.
// Each simdgroup takes ROWS rows of one matrix: A's simdgroups come first, then B's, and so on. An absent matrix has
// no rows, and the type of A.
const uint B_START = (A_ROWS + ROWS - 1) / ROWS;
const uint C_START = B_START + (B_ROWS + ROWS - 1) / ROWS;
const uint D_START = C_START + (C_ROWS + ROWS - 1) / ROWS;

const uint group = threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup;
const uint token = threadgroup_position_in_grid.x * TOKENS;
const uint tokens = uint(token_count);
const uint lane = thread_index_in_simdgroup;
const uint which = group < B_START ? 0 : group < C_START ? 1 : group < D_START ? 2 : 3;
const uint first = (group - (which == 0 ? 0 : which == 1 ? B_START : which == 2 ? C_START : D_START)) * ROWS;
const uint n_rows = which == 0 ? A_ROWS : which == 1 ? B_ROWS : which == 2 ? C_ROWS : D_ROWS;
const int type = which == 0 ? A_TYPE : which == 1 ? B_TYPE : which == 2 ? C_TYPE : D_TYPE;
if (first >= n_rows) {
  return;
}

MdRows<ROWS> rows;
MD_UNROLL for (uint i = 0; i < ROWS; i++) {
  const uint row = min(first + i, n_rows - 1);
  rows.at[i] = which == 0 ? md_row<A_TYPE, N_COLS>(a_weights, row)
      : which == 1        ? md_row<B_TYPE, N_COLS>(b_weights, row)
      : which == 2        ? md_row<C_TYPE, N_COLS>(c_weights, row)
                          : md_row<D_TYPE, N_COLS>(d_weights, row);
}
const device float* own_norm = NORM == MD_SPLIT_NORM ? norm + which : norm;
// Matrices of one type share one copy of the loop.
float sums[TOKENS * ROWS];
if (B_TYPE != A_TYPE && type == B_TYPE) {
  md_matvec<B_TYPE, N_COLS, ROWS, TOKENS, NORM, SUBNORMAL>(rows, x, token, tokens - 1, own_norm, epsilon, lane, sums);
} else if (C_TYPE != A_TYPE && C_TYPE != B_TYPE && type == C_TYPE) {
  md_matvec<C_TYPE, N_COLS, ROWS, TOKENS, NORM, SUBNORMAL>(rows, x, token, tokens - 1, own_norm, epsilon, lane, sums);
} else if (D_TYPE != A_TYPE && D_TYPE != B_TYPE && D_TYPE != C_TYPE && type == D_TYPE) {
  md_matvec<D_TYPE, N_COLS, ROWS, TOKENS, NORM, SUBNORMAL>(rows, x, token, tokens - 1, own_norm, epsilon, lane, sums);
} else {
  md_matvec<A_TYPE, N_COLS, ROWS, TOKENS, NORM, SUBNORMAL>(rows, x, token, tokens - 1, own_norm, epsilon, lane, sums);
}

const uint column = (which > 0 ? A_ROWS : 0) + (which > 1 ? B_ROWS : 0) + (which > 2 ? C_ROWS : 0) + first;
MD_UNROLL for (uint t = 0; t < TOKENS; t++) {
  MD_UNROLL for (uint i = 0; i < ROWS; i++) {
    if (lane == 0 && token + t < tokens && first + i < n_rows) {
      out[(token + t) * (A_ROWS + B_ROWS + C_ROWS + D_ROWS) + column + i] = sums[t * ROWS + i];
    }
  }
}
