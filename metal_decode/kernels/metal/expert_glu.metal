// swiglu.metal for a mixture of EXPERTS experts, with their biases if HAS_BIAS. Only the chosen experts' rows are read.
// The grid's x indexes the assignments of tokens to experts: TOP_K for each token.
const uint first = (threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup) * ROWS;
const uint assignment = threadgroup_position_in_grid.x;
const uint token = assignment / TOP_K;
const uint lane = thread_index_in_simdgroup;
if (first >= uint(N_ROWS)) {
  return;
}
const uint expert = min(uint(experts[assignment]), uint(EXPERTS - 1));

MdRows<2 * ROWS> rows;
MD_UNROLL for (int i = 0; i < ROWS; i++) {
  const uint row = expert * N_ROWS + min(first + uint(i), uint(N_ROWS - 1));
  rows.at[2 * i] = md_row<TYPE, N_COLS>(gate, row);
  rows.at[2 * i + 1] = md_row<TYPE, N_COLS>(up, row);
}
float sums[2 * ROWS];
md_matvec<TYPE, N_COLS, 2 * ROWS, 1, NORM, SUBNORMAL>(rows, x, token, token, norm, epsilon, lane, sums);

MD_UNROLL for (uint i = 0; i < ROWS; i++) {
  if (lane == 0 && first + i < uint(N_ROWS)) {
    const uint at = 2 * expert * N_ROWS + first + i;
    const float gate_value = HAS_BIAS ? sums[2 * i] + bias[at] : sums[2 * i];
    const float up_value = HAS_BIAS ? sums[2 * i + 1] + bias[at + N_ROWS] : sums[2 * i + 1];
    out[size_t(assignment) * N_ROWS + first + i] = md_activate<ACTIVATION>(gate_value, up_value);
  }
}
