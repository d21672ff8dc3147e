// out = hidden * sigmoid(weights . rmsnorm(x)), where `weights` is one row and `hidden` has `size` values for each token.
// One simdgroup takes one token.
const uint size = uint(hidden_size);
const uint lane = thread_position_in_grid.x;
const uint token = thread_position_in_grid.y;

MdRows<1> row;
row.at[0] = md_row<TYPE, N_COLS>(weights, 0);
float logit[1];
md_matvec<TYPE, N_COLS, 1, 1, MD_FUSED_NORM, false>(row, x, token, token, norm, epsilon, lane, logit);
const float gate = md_times_sigmoid(1.0f, logit[0]);
for (uint i = lane; i < uint(size); i += 32) {
  out[token * size + i] = hidden[token * size + i] * gate;
}
