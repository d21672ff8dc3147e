// A Gated DeltaNet layer, from its projections to its output heads. layers.py has the equations.
#include <cmath>

#include "ops.h"

namespace md {

void Ops::gated_delta_update(const float* rows, int count, const DeltaNet& net, DeltaState before, DeltaState after, float* out) {
  const Timed timed{*this};
  const size_t size = net.head_dim, channels = net.channels(), stride = net.rows(), tokens = count,
               kept = net.conv_kernel - 1;
  float* mixed = shared_.get<float>(tokens * channels);  // A head at a time: (heads, tokens, size).
  pool_.for_each(channels / size, [&](int head, int) {
    const size_t at = head * size;
    const auto input = [&](size_t i) {
      return (i < kept ? before.tail + i * channels : rows + (i - kept) * stride) + at;
    };
    for (size_t t = 0; t < tokens; t++) {
      float* __restrict to = mixed + (head * tokens + t) * size;
      std::fill_n(to, size, 0.0f);
      for (size_t tap = 0; tap <= kept; tap++) {
        const float *from = input(t + tap), *weights = net.convolution + tap * channels + at;
        for (size_t i = 0; i < size; i++) to[i] += from[i] * weights[i];
      }
      isa.activate(Activation::kSilu, to, nullptr, size, to);
      if (head < 2 * net.key_heads) isa.rms_norm(to, net.unit.weight, size, net.unit.epsilon, to);
    }
    for (size_t i = 0; i < kept; i++) std::copy_n(input(tokens + i), size, after.tail + i * channels + at);
  });
  pool_.for_each(net.value_heads, [&](size_t head, int thread) {
    float *output = per_thread_[thread].get<float>(tokens * (size + 2)), *rates = output + tokens * size;
    for (size_t t = 0; t < tokens; t++) {
      const float* beta = rows + t * stride + channels + net.out_dim() + head;
      const float alpha = beta[net.value_heads] + net.dt_bias[head];
      rates[2 * t] = std::exp(net.ssm_a[head] * (alpha > 20 ? alpha : std::log1p(std::exp(alpha))));
      rates[2 * t + 1] = 1 / (1 + std::exp(-*beta));
    }
    const auto own = [&](size_t index) { return mixed + index * tokens * size; };
    const size_t key_head = head % net.key_heads, matrix = head * size * size;
    isa.gated_delta_update({count, net.head_dim, own(key_head), own(net.key_heads + key_head), own(2 * net.key_heads + head), rates,
               before.matrices + matrix, after.matrices + matrix, output});
    for (size_t t = 0; t < tokens; t++, output += size) {
      // The queries were not divided by sqrt(size). To a norm, that is a larger epsilon.
      isa.rms_norm(output, net.out_norm.weight, size, net.out_norm.epsilon * size, output);
      const float* gate = rows + t * stride + channels + head * size;
      isa.activate(Activation::kSilu, gate, output, size, out + t * net.out_dim() + head * size);
    }
  });
}

}  // namespace md
