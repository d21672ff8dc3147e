// A Gated DeltaNet layer, from its projections to its output heads. layers.py has the equations.
#include <cmath>

#include "ops.h"

namespace md {

void Ops::gated_delta_update(const float* rows, int count, const DeltaNet& net, DeltaState before, DeltaState after,
                             float* out) {
  const Timed timed{*this};
  const size_t dim = net.head_dim, channels = net.channels(), stride = net.rows(), tokens = count,
               history = net.conv_kernel - 1;
  float* convolved = shared_.get<float>(tokens * channels);  // (heads, tokens, dim)
  pool_.for_each(channels / dim, [&](int head, int) {
    const size_t at = head * dim;
    const auto input = [&](size_t i) {
      return (i < history ? before.conv_state + i * channels : rows + (i - history) * stride) + at;
    };
    for (size_t t = 0; t < tokens; t++) {
      float* __restrict to = convolved + (head * tokens + t) * dim;
      std::fill_n(to, dim, 0.0f);
      for (size_t tap = 0; tap <= history; tap++) {
        const float *from = input(t + tap), *weights = net.convolution + tap * channels + at;
        for (size_t i = 0; i < dim; i++) to[i] += from[i] * weights[i];
      }
      isa.activate(Activation::kSilu, to, nullptr, dim, to);
      if (head < 2 * net.key_heads) isa.rms_norm(to, net.l2_norm.weight, dim, net.l2_norm.epsilon, to);
    }
    for (size_t i = 0; i < history; i++) std::copy_n(input(tokens + i), dim, after.conv_state + i * channels + at);
  });
  pool_.for_each(net.value_heads, [&](size_t head, int thread) {
    float *output = per_thread_[thread].get<float>(tokens * (dim + 2)), *gates = output + tokens * dim;
    for (size_t t = 0; t < tokens; t++) {
      const float* beta = rows + t * stride + channels + net.out_dim() + head;
      const float alpha = beta[net.value_heads] + net.dt_bias[head];
      gates[2 * t] = std::exp(net.ssm_a[head] * (alpha > 20 ? alpha : same_log1p(std::exp(alpha))));
      gates[2 * t + 1] = 1 / (1 + std::exp(-*beta));
    }
    const auto head_at = [&](size_t index) { return convolved + index * tokens * dim; };
    const size_t key_head = head % net.key_heads, matrix = head * dim * dim;
    isa.gated_delta_update({count, net.head_dim, head_at(key_head), head_at(net.key_heads + key_head),
        head_at(2 * net.key_heads + head), gates, before.matrices + matrix, after.matrices + matrix, output});
    for (size_t t = 0; t < tokens; t++, output += dim) {
      // The queries were not divided by sqrt(dim). Scaling the RMSNorm's epsilon by dim makes up for that.
      isa.rms_norm(output, net.out_norm.weight, dim, net.out_norm.epsilon * dim, output);
      const float* gate = rows + t * stride + channels + head * dim;
      isa.activate(Activation::kSilu, gate, output, dim, out + t * net.out_dim() + head * dim);
    }
  });
}

}  // namespace md
