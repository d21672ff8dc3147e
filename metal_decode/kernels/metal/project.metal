// out = weights . x, after a norm if NORMED, plus a residual if ADDED.
// Each simdgroup takes ROWS of the HEIGHT rows, for the token that is its y in the grid.
// Rows past the last repeat it, and are not written.
const uint first = (threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup) * ROWS;
const size_t token = threadgroup_position_in_grid.y;
if (first >= uint(HEIGHT)) {
  return;
}

MdRows<ROWS> rows;
MD_UNROLL for (int i = 0; i < ROWS; i++) {
  rows.at[i] = md_row<TYPE, WIDTH>(weights, min(first + uint(i), uint(HEIGHT - 1)));
}
float sums[ROWS];
md_matvec<TYPE, WIDTH, ROWS, NORMED>(rows, x + token * WIDTH, norm, epsilon, thread_index_in_simdgroup, sums);

MD_UNROLL for (int i = 0; i < ROWS; i++) {
  if (thread_index_in_simdgroup == 0 && first + uint(i) < uint(HEIGHT)) {
    const size_t at = token * HEIGHT + first + uint(i);
    out[at] = ADDED ? residual[at] + sums[i] : sums[i];
  }
}
