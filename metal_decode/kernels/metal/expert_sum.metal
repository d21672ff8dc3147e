// The MoE down projection: for each token, the sum over its TOP_K experts of route_weight * (weights . x + bias),
// plus a residual if ADD_RESIDUAL. x has a row for each (token, expert) assignment. The grid's x indexes the tokens.
const uint first = (threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup) * ROWS;
const uint token = threadgroup_position_in_grid.x;
const uint lane = thread_index_in_simdgroup;
if (first >= uint(N_ROWS)) {
  return;
}

float totals[ROWS];
MD_UNROLL for (int i = 0; i < ROWS; i++) {
  totals[i] = 0.0f;
}
for (uint assignment = token * TOP_K; assignment < (token + 1) * TOP_K; assignment++) {
  const uint expert_row = min(uint(experts[assignment]), uint(EXPERTS - 1)) * N_ROWS;
  MdRows<ROWS> rows;
  MD_UNROLL for (int i = 0; i < ROWS; i++) {
    rows.at[i] = md_row<TYPE, N_COLS>(weights, expert_row + min(first + uint(i), uint(N_ROWS - 1)));
  }
  float sums[ROWS];
  md_matvec<TYPE, N_COLS, ROWS, 1, NORM, SUBNORMAL>(rows, x, assignment, assignment, norm, epsilon, lane, sums);
  MD_UNROLL for (int i = 0; i < ROWS; i++) {
    const float expert_out = HAS_BIAS ? sums[i] + bias[expert_row + min(first + uint(i), uint(N_ROWS - 1))] : sums[i];
    totals[i] = metal::fma(float(route_weights[assignment]), expert_out, totals[i]);
  }
}

MD_UNROLL for (uint i = 0; i < ROWS; i++) {
  if (lane == 0 && first + i < uint(N_ROWS)) {
    const size_t at = size_t(token) * N_ROWS + first + i;
    out[at] = ADD_RESIDUAL ? residual[at] + totals[i] : totals[i];
  }
}
