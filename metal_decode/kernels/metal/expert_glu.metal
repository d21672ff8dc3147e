// swiglu.metal on stacks of EXPERTS matrices, with their biases if BIASED.
// Along the grid's x lie the route's places: USED for each token. Only a chosen expert's rows are read.
const uint first = (threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup) * ROWS;
const uint place = threadgroup_position_in_grid.x;
const uint lane = thread_index_in_simdgroup;
if (first >= uint(HEIGHT)) {
  return;
}
const uint expert = min(uint(experts[place]), uint(EXPERTS - 1));

MdRows<2 * ROWS> rows;
MD_UNROLL for (int i = 0; i < ROWS; i++) {
  const uint row = expert * HEIGHT + min(first + uint(i), uint(HEIGHT - 1));
  rows.at[2 * i] = md_row<TYPE, WIDTH>(gate, row);
  rows.at[2 * i + 1] = md_row<TYPE, WIDTH>(up, row);
}
float sums[2 * ROWS];
md_matvec<TYPE, WIDTH, 2 * ROWS, 1, NORMED>(rows, x, place / USED, place / USED, norm, epsilon, lane, sums);

MD_UNROLL for (uint i = 0; i < ROWS; i++) {
  if (lane == 0 && first + i < uint(HEIGHT)) {
    const uint at = 2 * expert * HEIGHT + first + i;
    const float gated = BIASED ? sums[2 * i] + bias[at] : sums[2 * i];
    const float raised = BIASED ? sums[2 * i + 1] + bias[at + HEIGHT] : sums[2 * i + 1];
    out[size_t(place) * HEIGHT + first + i] = md_activate<ACTIVATION>(gated, raised);
  }
}
