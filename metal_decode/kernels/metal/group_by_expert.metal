// Groups a pass's assignments of tokens to experts by expert, for matmul.metal, like llama.cpp's mul_mm_id_map0.
// One simdgroup takes one expert.
//   order  The assignments' indexes in `experts`, sorted by expert.
//   tiles  For each tile of up to 64 assignments: its expert, its start in `order`, and its length, which may be 0.
// An expert that has order[start:end] owns tiles start / 64 + expert to end / 64 + expert. Those are always enough,
// and the next expert's follow directly. So there are count / 64 + expert_count tiles, whatever the tokens chose.
const uint lane = thread_position_in_grid.x;
const uint expert = thread_position_in_grid.y;
const uint count = uint(assignment_count);
const uint last_expert = uint(expert_count) - 1;

uint earlier = 0;
uint own = 0;
for (uint i = lane; i < count; i += 32) {
  const uint chosen = min(uint(experts[i]), last_expert);
  earlier += chosen < expert ? 1u : 0u;
  own += chosen == expert ? 1u : 0u;
}
const uint start = simd_sum(earlier);
const uint end = start + simd_sum(own);

uint at = start + simd_prefix_exclusive_sum(own);
for (uint i = lane; i < count; i += 32) {
  if (min(uint(experts[i]), last_expert) == expert) {
    order[at++] = i;
  }
}

for (uint i = lane; i <= end / 64 - start / 64; i += 32) {
  const uint first = min(start + 64 * i, end);
  device uint* tile = tiles + 3 * (start / 64 + expert + i);
  tile[0] = expert;
  tile[1] = first;
  tile[2] = min(end - first, 64u);
}
