// The first half of attention for 1 to 8 tokens (split-KV, as in flash decoding). It only reads the KV cache.
//
// Position p belongs to split p % SPLITS. A threadgroup takes one split of one KV head for one token, and all the GQA
// query heads that share that KV head, so it loads each key and value once. It walks its visible positions in rising
// order with an online softmax. That order depends on the token's position alone, and every width runs this same
// compiled code, so the result is batch-invariant. attention_merge.metal combines the splits.
//
// A thread owns ELEMENTS neighbouring elements of every head. Where one simdgroup's registers could not hold all the
// query heads, SIMDGROUPS of them share the head dimension, and add their parts of a score through threadgroup memory.
//
// q is (tokens, KV_HEADS * GQA, HEAD_DIM), and cache is (2, KV_HEADS, capacity, ROW). With a WINDOW, the cache is a ring
// buffer. If it is QUANTIZED, its rows are as kv_quantize.metal writes them, and ELEMENTS divides 32.
// For each token, head and split, scratch_values gets the weighted sum of the values, and
// scratch_softmax the largest score and the sum of the weights. A split with no visible position writes nothing.
threadgroup float partial_scores[SIMDGROUPS * TILE * GQA];
const uint token = threadgroup_position_in_grid.x;
const uint split = threadgroup_position_in_grid.y;
const uint kv_head = threadgroup_position_in_grid.z;
const uint lane = thread_index_in_simdgroup;
const uint simdgroup = simdgroup_index_in_threadgroup;
const uint element = (simdgroup * 32 + lane) * ELEMENTS;
const bool all_in_head = SIMDGROUPS * 32 * ELEMENTS == HEAD_DIM;

const uint last = uint(start[0]) + token;
const uint earliest = md_first_visible(last, WINDOW);
const uint first = earliest + (split + SPLITS - earliest % SPLITS) % SPLITS;
if (first > last) {
  return;
}
const uint head = (token * KV_HEADS + kv_head) * GQA;
const size_t keys_at = size_t(kv_head) * uint(capacity) * ROW;
const size_t keys_to_values = size_t(KV_HEADS) * uint(capacity) * ROW;

float queries[GQA][ELEMENTS];
float sums[GQA][ELEMENTS];
float max_scores[GQA];
float totals[GQA];
MD_UNROLL for (uint h = 0; h < GQA; h++) {
  max_scores[h] = MD_LOWEST_SCORE;
  totals[h] = 0.0f;
  MD_UNROLL for (uint e = 0; e < ELEMENTS; e++) {
    queries[h][e] = all_in_head || element + e < HEAD_DIM ? float(q[(head + h) * HEAD_DIM + element + e]) : 0.0f;
    sums[h][e] = 0.0f;
  }
}

// Each trip takes TILE positions, so that their loads overlap and they share one rescaling of the sums.
for (uint position = first; position <= last; position += TILE * SPLITS) {
  float keys[TILE][ELEMENTS];
  float values[TILE][ELEMENTS];
  MD_UNROLL for (uint t = 0; t < TILE; t++) {
    const uint p = position + t * SPLITS;
    const size_t at = keys_at + size_t(WINDOW > 0 ? p % uint(capacity) : p) * ROW;
    MD_UNROLL for (uint e = 0; e < ELEMENTS; e++) {
      keys[t][e] = 0.0f;
      values[t][e] = 0.0f;
    }
    if (p <= last) {
      MD_UNROLL for (uint e = 0; e < ELEMENTS; e++) {
        if (all_in_head || element + e < HEAD_DIM) {
          keys[t][e] = float(cache[at + element + e]);
          values[t][e] = float(cache[at + keys_to_values + element + e]);
        }
      }
      if (QUANTIZED && (all_in_head || element < HEAD_DIM)) {
        const size_t largest_at = at + HEAD_DIM + element / 32 * 2;
        const float key_scale = float(*(const device half*)(cache + largest_at)) * (1.0f / 127.0f);
        const float value_scale = float(*(const device half*)(cache + largest_at + keys_to_values)) * (1.0f / 127.0f);
        MD_UNROLL for (uint e = 0; e < ELEMENTS; e++) {
          keys[t][e] *= key_scale;
          values[t][e] *= value_scale;
        }
      }
    }
  }

  float scores[TILE * GQA];
  MD_UNROLL for (uint i = 0; i < TILE * GQA; i++) {
    float lane_score = 0.0f;
    MD_UNROLL for (uint e = 0; e < ELEMENTS; e++) {
      lane_score = metal::fma(queries[i / TILE][e], keys[i % TILE][e], lane_score);
    }
    scores[i] = simd_sum(lane_score);
  }
  if (SIMDGROUPS > 1) {
    if (lane == 0) {
      MD_UNROLL for (uint i = 0; i < TILE * GQA; i++) {
        partial_scores[i * SIMDGROUPS + simdgroup] = scores[i];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    MD_UNROLL for (uint i = 0; i < TILE * GQA; i++) {
      scores[i] = partial_scores[i * SIMDGROUPS];
      MD_UNROLL for (uint other = 1; other < SIMDGROUPS; other++) {
        scores[i] += partial_scores[i * SIMDGROUPS + other];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);  // The next trip overwrites partial_scores.
  }

  MD_UNROLL for (uint h = 0; h < GQA; h++) {
    float new_max = max_scores[h];
    MD_UNROLL for (uint t = 0; t < TILE; t++) {
      scores[h * TILE + t] = position + t * SPLITS <= last ? scores[h * TILE + t] * scale : MD_LOWEST_SCORE;
      new_max = max(new_max, scores[h * TILE + t]);
    }
    const float rescale = metal::fast::exp(max_scores[h] - new_max);
    max_scores[h] = new_max;
    totals[h] *= rescale;
    MD_UNROLL for (uint e = 0; e < ELEMENTS; e++) {
      sums[h][e] *= rescale;
    }
    MD_UNROLL for (uint t = 0; t < TILE; t++) {
      const float weight = metal::fast::exp(scores[h * TILE + t] - new_max);
      totals[h] += weight;
      MD_UNROLL for (uint e = 0; e < ELEMENTS; e++) {
        sums[h][e] = metal::fma(weight, values[t][e], sums[h][e]);
      }
    }
  }
}

MD_UNROLL for (uint h = 0; h < GQA; h++) {
  const uint row = (head + h) * SPLITS + split;
  MD_UNROLL for (uint e = 0; e < ELEMENTS; e++) {
    if (all_in_head || element + e < HEAD_DIM) {
      scratch_values[row * HEAD_DIM + element + e] = sums[h][e];
    }
  }
  if (element == 0) {
    scratch_softmax[2 * row] = max_scores[h];
    scratch_softmax[2 * row + 1] = totals[h];
  }
}
