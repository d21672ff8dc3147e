// Takes the RMSNorm out of the matvecs' inner loop, for a pass of several tokens. See MD_SPLIT_NORM in matvec.metal.
// The grid's y indexes the tokens. Along x, simdgroup i < 4 writes 1 / rms(x) for a matrix of TYPE_i, since up to four
// matrices read one input. Every later thread multiplies four activations by the norm's weights.
const uint index = thread_position_in_grid.x;
const uint token = thread_position_in_grid.y;
const uint lane = index % 32;
const uint row = token * N_COLS;

if (index < 128) {
  const uint matrix = index / 32;
  const float inverse_rms = matrix == 0 ? md_inverse_rms_for<TYPE_0, N_COLS>(x + row, epsilon, lane)
      : matrix == 1                     ? md_inverse_rms_for<TYPE_1, N_COLS>(x + row, epsilon, lane)
      : matrix == 2                     ? md_inverse_rms_for<TYPE_2, N_COLS>(x + row, epsilon, lane)
                                        : md_inverse_rms_for<TYPE_3, N_COLS>(x + row, epsilon, lane);
  if (lane == 0) {
    scales[4 * token + matrix] = inverse_rms;
  }
} else {
  const uint at = 4 * (index - 128);
  *(device float4*)(weighted + row + at) = md_four(x + row + at) * md_four(norm + at);
}
