// out = weights . x for a short prefill, in 8 x 8 tiles: weights (rows, columns) times x (columns, tokens).
// Each simdgroup takes ROWS rows and TOKENS tokens, both multiples of 8, on the same grid as project.metal.
//
// A lane holds two adjacent elements in one row of each matrix. Columns may come in any order, if weights and x agree.
// So the four lanes of a row each unpack one chunk of eight weights, and product j takes weights j and j + 4 of each.
typedef MdBlock<TYPE> Block;
const uint first = (threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup) * ROWS;
const uint token = threadgroup_position_in_grid.x * TOKENS;
const uint tokens = uint(token_count);
const uint lane = thread_index_in_simdgroup;
if (first >= uint(N_ROWS)) {
  return;
}
const uint lane_row = (lane / 4 & 4) + lane / 2 % 4;
const uint lane_col = (lane / 4 & 2) * 2 + lane % 2 * 2;

simdgroup_matrix<float, 8, 8> sums[ROWS / 8 * (TOKENS / 8)];
MD_UNROLL for (int i = 0; i < ROWS / 8 * (TOKENS / 8); i++) {
  sums[i].thread_elements()[0] = 0.0f;
  sums[i].thread_elements()[1] = 0.0f;
}

for (uint b = 0; b < uint(N_COLS / Block::VALUES); b++) {
  for (uint first_chunk = 0; first_chunk < uint(Block::VALUES / 8); first_chunk += 4) {  // `part` varies fastest.
    const uint w_chunk = first_chunk + lane_col / 2;
    simdgroup_matrix<float, 8, 8> left[ROWS / 8 * 4];
    MD_UNROLL for (uint i = 0; i < ROWS / 8; i++) {
      const device uchar* row = md_row<TYPE, N_COLS>(weights, min(first + 8 * i + lane_row, uint(N_ROWS - 1)));
      const device uchar* block = row + b * Block::BYTES;
      const MdWeights values = Block::weights(block, w_chunk % Block::LANES, w_chunk / Block::LANES, false);
      MD_UNROLL for (uint j = 0; j < 4; j++) {
        left[4 * i + j].thread_elements()[0] = values.first[j];
        left[4 * i + j].thread_elements()[1] = values.second[j];
      }
    }

    const uint x_chunk = first_chunk + lane_row / 2;
    const uint column = b * Block::VALUES + Block::start(x_chunk % Block::LANES, x_chunk / Block::LANES) + lane_row % 2 * 4;
    MD_UNROLL for (uint t = 0; t < TOKENS / 8; t++) {
      const float4 x_even = md_four(x + min(token + 8 * t + lane_col, tokens - 1) * uint(N_COLS) + column);
      const float4 x_odd = md_four(x + min(token + 8 * t + lane_col + 1, tokens - 1) * uint(N_COLS) + column);
      MD_UNROLL for (uint j = 0; j < 4; j++) {
        simdgroup_matrix<float, 8, 8> right;
        right.thread_elements()[0] = x_even[j];
        right.thread_elements()[1] = x_odd[j];
        MD_UNROLL for (uint i = 0; i < ROWS / 8; i++) {
          simdgroup_multiply_accumulate(sums[t * (ROWS / 8) + i], left[4 * i + j], right, sums[t * (ROWS / 8) + i]);
        }
      }
    }
  }
}

MD_UNROLL for (uint t = 0; t < TOKENS / 8; t++) {
  MD_UNROLL for (uint i = 0; i < ROWS / 8; i++) {
    MD_UNROLL for (uint e = 0; e < 2; e++) {
      const uint out_token = token + 8 * t + lane_col + e;
      if (out_token < tokens && first + 8 * i + lane_row < uint(N_ROWS)) {
        out[size_t(out_token) * N_ROWS + first + 8 * i + lane_row] = sums[t * (ROWS / 8) + i].thread_elements()[e];
      }
    }
  }
}
