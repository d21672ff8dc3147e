// For each token, the sum over its USED experts of share * (weights . x + bias), plus a residual if ADDED.
// x has a row for each place of the route. Tokens lie along the grid's x, one to a simdgroup.
const uint first = (threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup) * ROWS;
const uint token = threadgroup_position_in_grid.x;
const uint lane = thread_index_in_simdgroup;
if (first >= uint(HEIGHT)) {
  return;
}

float totals[ROWS];
MD_UNROLL for (int i = 0; i < ROWS; i++) {
  totals[i] = 0.0f;
}
for (uint place = token * USED; place < (token + 1) * USED; place++) {
  const uint top = min(uint(experts[place]), uint(EXPERTS - 1)) * HEIGHT;
  MdRows<ROWS> rows;
  MD_UNROLL for (int i = 0; i < ROWS; i++) {
    rows.at[i] = md_row<TYPE, WIDTH>(weights, top + min(first + uint(i), uint(HEIGHT - 1)));
  }
  float sums[ROWS];
  md_matvec<TYPE, WIDTH, ROWS, 1, NORMED>(rows, x, place, place, norm, epsilon, lane, sums);
  MD_UNROLL for (int i = 0; i < ROWS; i++) {
    const float own = BIASED ? sums[i] + bias[top + min(first + uint(i), uint(HEIGHT - 1))] : sums[i];
    totals[i] = metal::fma(float(shares[place]), own, totals[i]);
  }
}

MD_UNROLL for (uint i = 0; i < ROWS; i++) {
  if (lane == 0 && first + i < uint(HEIGHT)) {
    const size_t at = size_t(token) * HEIGHT + first + i;
    out[at] = ADDED ? residual[at] + totals[i] : totals[i];
  }
}
