// The MoE down projection: for each token, the sum over its TOP_K experts of route_weight * (weights . x + bias),
// plus a residual if ADD_RESIDUAL. x has a row for each (token, expert) assignment. The grid's x indexes the tokens.
//
// An expert's rows are short: 768 columns of a K-quant would keep only 24 lanes busy. So the lanes are divided among
// SIDE_BY_SIDE experts, and one simd_sum for each row adds up all the experts.
const uint PLACES = 32 / MdBlock<TYPE>::LANES;  // The blocks that a simdgroup can read at once: a power of two.
// The largest power of two that divides TOP_K, up to PLACES.
const uint SIDE_BY_SIDE = uint(TOP_K & -TOP_K) < PLACES ? uint(TOP_K & -TOP_K) : PLACES;
const uint TEAM = 32 / SIDE_BY_SIDE;  // The lanes of one expert.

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
for (uint k = 0; k < TOP_K; k += SIDE_BY_SIDE) {
  const uint assignment = token * TOP_K + k + lane / TEAM;
  const uint expert_row = min(uint(experts[assignment]), uint(EXPERTS - 1)) * N_ROWS;
  MdRows<ROWS> rows;
  MD_UNROLL for (int i = 0; i < ROWS; i++) {
    rows.at[i] = md_row<TYPE, N_COLS>(weights, expert_row + min(first + uint(i), uint(N_ROWS - 1)));
  }
  float sums[ROWS];
  float squares[1];
  md_lane_sums<TYPE, N_COLS, ROWS, 1, NORM, SUBNORMAL>(
      rows, x, assignment, assignment, norm, lane % TEAM, TEAM, sums, squares);
  MD_UNROLL for (int i = 0; i < ROWS; i++) {
    const bool adds_bias = HAS_BIAS && lane % TEAM == 0;
    const float share = adds_bias ? sums[i] + bias[expert_row + min(first + uint(i), uint(N_ROWS - 1))] : sums[i];
    totals[i] = metal::fma(float(route_weights[assignment]), share, totals[i]);
  }
}

MD_UNROLL for (uint i = 0; i < ROWS; i++) {
  const float total = simd_sum(totals[i]);
  if (lane == 0 && first + i < uint(N_ROWS)) {
    const size_t at = size_t(token) * N_ROWS + first + i;
    out[at] = ADD_RESIDUAL ? residual[at] + total : total;
  }
}
