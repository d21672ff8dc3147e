// out[y] = row indexes[y] of the weights, dequantized. It serves the embedding lookup, and the fallback of matmul.metal.
// Each thread takes one lane's part of one block.
typedef MdBlock<TYPE> Block;
const uint b = thread_position_in_grid.x / Block::LANES;
const uint part = thread_position_in_grid.x % Block::LANES;
if (b >= uint(N_COLS / Block::VALUES)) {
  return;
}
const uint row = min(uint(indexes[thread_position_in_grid.y]), uint(N_ROWS - 1));
const device uchar* block = md_row<TYPE, N_COLS>(weights, row) + b * Block::BYTES;
device OUT* dst = out + size_t(thread_position_in_grid.y) * N_COLS + b * Block::VALUES;

MD_UNROLL for (int r = 0; r < Block::CHUNKS; r++) {
  const MdWeights values = Block::weights(block, part, r, false);
  MD_UNROLL for (int i = 0; i < 4; i++) {
    dst[Block::start(part, r) + i] = OUT(values.first[i]);
    dst[Block::start(part, r) + 4 + i] = OUT(values.second[i]);
  }
}
