// out = weights . x for a pass of more than 8 tokens, straight from the blocks.
//   GLU      out = ACTIVATION(weights . x, up . x), with the biases of both if HAS_BIAS.
//   INDEXED  The matrices are stacks of experts, as in llama.cpp's mul_mm_id. A "token" is then an assignment of a
//            token to an expert, `tiles` and `order` come from group_by_expert.metal, and INPUT_USES consecutive
//            assignments share one row of x.
//
// A threadgroup of four simdgroups computes a tile of 64 rows (with GLU, 32 of each matrix) by 64 tokens. In each step
// it dequantizes 32 columns of those rows into threadgroup memory, and copies the same columns of x there. Each
// simdgroup then multiplies half of the rows by half of the tokens, in 8 x 8 fragments.
//
//   before the M5                      this kernel   llama.cpp's mul_mm   MLX's qmm_t
//   rows x tokens x columns            64 x 64 x 32  64 x 32 x 32         32 x 32 x 32
//   a simdgroup's rows x tokens        32 x 32       32 x 16              16 x 16
//   weights and x in threadgroup       f16, f32      f16, f16             f16, f16
//   threadgroup memory                 12 KB         6 KB                 5 KB
//   loads of a weight, for 512 tokens  8             16                   16
//   loads of an x, for 4,096 rows      64            64                   128
//
// - x stays float32, because the input of a down projection can overflow float16. That doubles its bytes.
// - So a simdgroup takes 32 x 32, as in MLX's larger float matmul. It then reads as many bytes of threadgroup memory
//   for each product as llama.cpp does, and each weight is dequantized half as often.
// - A tile of 64 tokens would waste work on a short pass, or on an expert that few tokens chose. So fragments past the
//   last token are skipped. To share the rest evenly, simdgroups 0 and 1 take the even groups of 8 tokens, and 2 and 3
//   the odd ones.
typedef MdBlock<TYPE> Block;
const uint lane = thread_index_in_simdgroup;
const uint simd_index = simdgroup_index_in_threadgroup;
// The grid's x varies fastest. It indexes tokens, so that neighbours share their weights, or for experts rows.
const uint tile = INDEXED ? threadgroup_position_in_grid.y : threadgroup_position_in_grid.x;
const uint first_row = (INDEXED ? threadgroup_position_in_grid.x : threadgroup_position_in_grid.y) * (GLU ? 32 : 64);
const uint expert = INDEXED ? uint(tiles[3 * tile]) : 0u;
const uint first_token = INDEXED ? uint(tiles[3 * tile + 1]) : 64 * tile;
const uint tokens = INDEXED ? uint(tiles[3 * tile + 2]) : min(uint(token_count) - first_token, 64u);

// Both tiles are stored fragment by fragment, with one element for each lane. So a simdgroup reads 512 consecutive
// bytes at a time, and needs no padding against bank conflicts.
//
// The columns of a product may come in any order, if weights and x agree. A step's 32 columns are four chunks of
// eight, and take four 8 x 8 products. Product j takes columns j and j + 4 of each chunk. So one load gives a lane its
// weights for all four.
threadgroup uint4 weight_tile[8 * 32];  // [fragment of 8 rows][lane]: two float16 values for each product.
threadgroup float4 x_tile[16 * 32];     // [fragment of 8 tokens][the lane's first or second token][lane]
if (tokens == 0) {
  return;
}

// This thread fills two neighbouring elements of weight_tile, which are two chunks of one row.
const uint slot = 2 * (32 * simd_index + lane);
const uint slot_row = first_row + md_fragment_start(slot / 32, GLU) + md_fragment_row(slot % 32);
const uint own_row = expert * N_ROWS + min(slot_row, uint(N_ROWS - 1));
const bool fills_up = GLU && slot / 64 % 2 == 1;
const device uchar* blocks = fills_up ? md_row<TYPE, N_COLS>(up, own_row) : md_row<TYPE, N_COLS>(weights, own_row);

// The simdgroup's fragment t of tokens starts at token 16 t + token_offset. Two simdgroups share those tokens:
// one copies the even ones and one the odd ones, and both read them all.
const uint token_offset = simd_index / 2 * 8;
const uint lane_row = md_fragment_row(lane);
const uint lane_column = md_fragment_column(lane);
uint x_starts[4];
MD_UNROLL for (uint t = 0; t < 4; t++) {
  const uint token = first_token + min(16 * t + token_offset + lane_column + simd_index % 2, tokens - 1);
  x_starts[t] = (INDEXED ? uint(order[token]) / INPUT_USES : token) * N_COLS + lane_row % 2 * 4;
}

simdgroup_matrix<float, 8, 8> sums[16];
MD_UNROLL for (uint i = 0; i < 16; i++) {
  sums[i].thread_elements()[0] = 0.0f;
  sums[i].thread_elements()[1] = 0.0f;
}

for (uint step = 0; step < uint(N_COLS / 32); step++) {
  const uint b = step / (Block::VALUES / 32);
  const uint first_chunk = step % (Block::VALUES / 32) * 4;
  uint4 dequantized[2];
  MD_UNROLL for (uint i = 0; i < 2; i++) {
    const uint2 place = md_part_and_r<TYPE>(first_chunk + md_fragment_column(slot % 32) / 2 + i);
    dequantized[i] = md_half_pairs(Block::weights(blocks + b * Block::BYTES, place.x, place.y, SUBNORMAL));
  }
  const uint2 x_place = md_part_and_r<TYPE>(first_chunk + lane_row / 2);
  const uint column = b * Block::VALUES + Block::start(x_place.x, x_place.y);

  threadgroup_barrier(mem_flags::mem_threadgroup);
  weight_tile[slot] = dequantized[0];
  weight_tile[slot + 1] = dequantized[1];
  MD_UNROLL for (uint t = 0; t < 4; t++) {
    if (16 * t + token_offset < tokens) {
      x_tile[(4 * t + simd_index) * 32 + lane] = md_four(x + (x_starts[t] + column));
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  simdgroup_matrix<float, 8, 8> left[16];
  MD_UNROLL for (uint i = 0; i < 4; i++) {
    const uint4 pairs = weight_tile[(simd_index % 2 * 4 + i) * 32 + lane];
    MD_UNROLL for (uint j = 0; j < 4; j++) {
      const float2 pair = float2(as_type<half2>(uint(pairs[j])));
      left[4 * i + j].thread_elements()[0] = pair.x;
      left[4 * i + j].thread_elements()[1] = pair.y;
    }
  }
  MD_UNROLL for (uint t = 0; t < 4; t++) {
    if (16 * t + token_offset < tokens) {
      const float4 of_first = x_tile[(4 * t + simd_index / 2 * 2) * 32 + lane];
      const float4 of_second = x_tile[(4 * t + simd_index / 2 * 2 + 1) * 32 + lane];
      MD_UNROLL for (uint j = 0; j < 4; j++) {
        simdgroup_matrix<float, 8, 8> right;
        right.thread_elements()[0] = of_first[j];
        right.thread_elements()[1] = of_second[j];
        MD_UNROLL for (uint i = 0; i < 4; i++) {
          simdgroup_multiply_accumulate(sums[4 * t + i], left[4 * i + j], right, sums[4 * t + i]);
        }
      }
    }
  }
}

MD_UNROLL for (uint t = 0; t < 4; t++) {
  MD_UNROLL for (uint e = 0; e < 2; e++) {
    const uint token = 16 * t + token_offset + lane_column + e;
    MD_UNROLL for (uint i = 0; i < (GLU ? 2u : 4u); i++) {
      const uint row = first_row + md_fragment_start(simd_index % 2 * 4 + i, GLU) + lane_row;
      if (token < tokens && row < uint(N_ROWS)) {
        float value = sums[4 * t + i].thread_elements()[e];
        if (GLU) {
          const float up_value = sums[4 * t + i % 2 + 2].thread_elements()[e];
          const uint at = 2 * expert * N_ROWS + row;
          value = HAS_BIAS ? md_activate<ACTIVATION>(value + bias[at], up_value + bias[at + N_ROWS])
                           : md_activate<ACTIVATION>(value, up_value);
        }
        out[size_t(INDEXED ? uint(order[first_token + token]) : first_token + token) * N_ROWS + row] = value;
      }
    }
  }
}
