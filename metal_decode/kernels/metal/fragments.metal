// How matmul.metal lays blocks out in the 8 x 8 fragments of simdgroup_matrix.

// A lane holds two neighbouring elements in one row of a fragment. This layout is MLX's BaseMMAFrag::get_coord.
inline uint md_fragment_row(uint lane) {
  return (lane / 4 & 4) + lane / 2 % 4;
}

inline uint md_fragment_column(uint lane) {
  return (lane / 4 & 2) * 2 + lane % 2 * 2;
}

// The first row of one of a tile's eight fragments. With `glu`, their order is gate, gate, up, up for the first 16 rows,
// and then the same for the next 16.
inline uint md_fragment_start(uint index, bool glu) {
  return 8 * (glu ? index / 4 * 2 + index % 2 : index);
}

// Numbers a block's chunks so that each four cover 32 consecutive columns, and returns one's `part` and `r`.
// quants.metal explains those terms.
template <int TYPE>
inline uint2 md_part_and_r(uint chunk) {
  typedef MdBlock<TYPE> Block;
  return Block::start(0, 1) == 8 ? uint2(chunk / Block::CHUNKS, chunk % Block::CHUNKS)
                                 : uint2(chunk % Block::LANES, chunk / Block::LANES);
}

// Rounds a chunk's weights to float16. Element j has weights j and j + 4.
inline uint4 md_half_pairs(MdWeights weights) {
  return uint4(
      as_type<uint>(half2(half(weights.first.x), half(weights.second.x))),
      as_type<uint>(half2(half(weights.first.y), half(weights.second.y))),
      as_type<uint>(half2(half(weights.first.z), half(weights.second.z))),
      as_type<uint>(half2(half(weights.first.w), half(weights.second.w))));
}
