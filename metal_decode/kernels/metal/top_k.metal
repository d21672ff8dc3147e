// Chooses each token's TOP_K experts, best first, and weights them by a softmax over their logits.
// An expert's logit is logits * logit_scale, plus its bias if HAS_BIAS. With HAS_SCALES, `scales` multiplies its weight.
// One simdgroup takes one token, so the result is batch-invariant. Of two equal logits, the lower expert wins.
const uint lane = thread_position_in_grid.x;
const uint token = thread_position_in_grid.y;
const float TAKEN = as_type<float>(0xff800000u);  // Minus infinity.

float candidates[(EXPERTS + 31) / 32];
MD_UNROLL for (uint j = 0; j < (EXPERTS + 31) / 32; j++) {
  const uint expert = min(lane + 32 * j, uint(EXPERTS - 1));
  const float logit = logits[token * EXPERTS + expert] * logit_scale;
  candidates[j] = lane + 32 * j >= uint(EXPERTS) ? TAKEN : HAS_BIAS ? logit + bias[expert] : logit;
}

uint chosen[TOP_K];
float exponentials[TOP_K];
float largest = 0.0f;
float total = 0.0f;
MD_UNROLL for (uint k = 0; k < TOP_K; k++) {
  float own_logit = TAKEN;
  uint own_expert = EXPERTS - 1;  // Logits that are not finite still give a valid expert.
  MD_UNROLL for (uint j = 0; j < (EXPERTS + 31) / 32; j++) {
    own_expert = candidates[j] > own_logit ? lane + 32 * j : own_expert;
    own_logit = candidates[j] > own_logit ? candidates[j] : own_logit;
  }
  const float logit = simd_max(own_logit);
  chosen[k] = simd_min(own_logit == logit ? own_expert : uint(EXPERTS - 1));
  MD_UNROLL for (uint j = 0; j < (EXPERTS + 31) / 32; j++) {
    candidates[j] = lane + 32 * j == chosen[k] ? TAKEN : candidates[j];
  }
  largest = k == 0 ? logit : largest;
  exponentials[k] = metal::precise::exp(logit - largest);
  total += exponentials[k];
}

MD_UNROLL for (uint k = 0; k < TOP_K; k++) {
  if (lane == 0) {
    experts[token * TOP_K + k] = chosen[k];
    route_weights[token * TOP_K + k] = exponentials[k] / total * (HAS_SCALES ? float(scales[chosen[k]]) : 1.0f);
  }
}
