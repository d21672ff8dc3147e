// The second half of attention: combines the splits of attention.metal, and the attention sink if HAS_SINKS.
// A thread takes one element of one head of one token. out is (tokens, HEADS, HEAD_DIM).
// The splits are taken in the order of their earliest visible positions, so those that wrote nothing are never read.
// If QUANTIZED, HEAD_DIM is a multiple of 32, and each simdgroup undoes the rotation of its 32 elements.
const uint TILE = 8;  // The loads of this many splits overlap.
const uint element = thread_position_in_grid.x;
const uint head = thread_position_in_grid.y;
const uint token = thread_position_in_grid.z;
const uint position = uint(start[0]) + token;
const uint first = md_first_visible(position, WINDOW);
const uint last = min(position, first + uint(SPLITS - 1));

float max_score = HAS_SINKS ? float(sinks[head]) : MD_LOWEST_SCORE;
float total = HAS_SINKS ? 1.0f : 0.0f;
float sum = 0.0f;
for (uint p = first; p <= last; p += TILE) {
  float max_scores[TILE];
  float totals[TILE];
  float values[TILE];
  float new_max = max_score;
  MD_UNROLL for (uint t = 0; t < TILE; t++) {
    const uint row = (token * HEADS + head) * SPLITS + min(p + t, last) % SPLITS;
    max_scores[t] = scratch_softmax[2 * row];
    totals[t] = scratch_softmax[2 * row + 1];
    values[t] = scratch_values[row * HEAD_DIM + element];
    new_max = max(new_max, max_scores[t]);
  }
  const float rescale = metal::fast::exp(max_score - new_max);
  max_score = new_max;
  total *= rescale;
  sum *= rescale;
  MD_UNROLL for (uint t = 0; t < TILE; t++) {
    const float weight = p + t <= last ? metal::fast::exp(max_scores[t] - new_max) : 0.0f;
    total = metal::fma(weight, totals[t], total);
    sum = metal::fma(weight, values[t], sum);
  }
}
const float mean = sum / total;
out[(token * HEADS + head) * HEAD_DIM + element] = OUT(QUANTIZED ? md_hadamard(mean, element % 32) : mean);
