// out = silu(gate . norm(x)) * (up . norm(x)).
// Each simdgroup takes ROWS / 2 outputs, so as many rows of each matrix, for the token that is its y.
const uint first = (threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup) * (ROWS / 2);
const size_t token = threadgroup_position_in_grid.y;
if (first >= uint(HEIGHT)) {
  return;
}

MdRows<ROWS> rows;
MD_UNROLL for (int i = 0; i < ROWS / 2; i++) {
  const uint row = min(first + uint(i), uint(HEIGHT - 1));
  rows.at[2 * i] = md_row<TYPE, WIDTH>(gate, row);
  rows.at[2 * i + 1] = md_row<TYPE, WIDTH>(up, row);
}
float sums[ROWS];
md_matvec<TYPE, WIDTH, ROWS, true>(rows, x + token * WIDTH, norm, epsilon, thread_index_in_simdgroup, sums);

MD_UNROLL for (int i = 0; i < ROWS / 2; i++) {
  if (thread_index_in_simdgroup == 0 && first + uint(i) < uint(HEIGHT)) {
    // Fast math makes no promise about infinities, so the exponential must not overflow.
    const float decay = metal::exp(min(-sums[2 * i], 80.0f));
    out[token * HEIGHT + first + uint(i)] = sums[2 * i] / (1.0f + decay) * sums[2 * i + 1];
  }
}
