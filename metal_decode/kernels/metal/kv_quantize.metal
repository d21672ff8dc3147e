// Prepares a pass for a q8_0 KV cache: rotates the queries, and rotates and rounds the new keys and values.
// A simdgroup takes one group of 32 values. The first query_groups groups are q's, and the rest are kv's.
// `rows` gets the layout of cache_type.py: for each head, its integers, and then each group's largest magnitude.
const uint GROUPS = HEAD_DIM / 32;
const uint lane = thread_index_in_simdgroup;
if (thread_position_in_grid.y < uint(query_groups)) {
  const uint at = thread_position_in_grid.y * 32 + lane;
  rotated_q[at] = md_hadamard(float(q[at]), lane);
  return;
}
const uint group = thread_position_in_grid.y - uint(query_groups);
const float value = md_hadamard(float(kv[group * 32 + lane]), lane);
float largest = max(value, -value);
MD_UNROLL for (uint step = 1; step < 32; step *= 2) {
  largest = max(largest, simd_shuffle_xor(largest, ushort(step)));
}
const half stored = half(largest);
const float integer = metal::rint(value * (127.0f / max(float(stored), 1e-30f)));

device int8_t* row = rows + group / GROUPS * (34 * GROUPS);
row[group % GROUPS * 32 + lane] = int8_t(min(127.0f, max(-127.0f, integer)));
if (lane == 0) {
  ((device half*)(row + HEAD_DIM))[group % GROUPS] = stored;
}
