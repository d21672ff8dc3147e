// The operations built on matrix products: embedding, linear layers, the MLP and mixture-of-experts (MoE) routing.
#include <cmath>
#include <cstring>
#include <numeric>

#include "ops.h"

namespace md {
namespace {

// The size of a work item. Large items stream from memory best, but the last one keeps all other threads waiting.
// An item has all the streams, unless that would leave a thread fewer than four items.
int strips_per_item(const Projection& p, size_t experts, size_t inputs, int threads) {
  const size_t strip_bytes = p.matrices[0].strip_bytes(), tokens = divide_up(inputs, experts);
  const size_t thread_strips = experts * p.rows / (kStripRows * threads);
  const size_t streams = p.matrices[0].streams();
  if (thread_strips < 4 * streams) return thread_strips < 8 ? 1 : 2;
  const size_t item_bytes = std::clamp<size_t>(thread_strips * strip_bytes / (32 * tokens), 32 << 10, 256 << 10);
  return divide_up(item_bytes, streams * strip_bytes) * streams;
}

// Writes the sums of `rows` rows, which are (strips, tokens, kStripRows), to each token's row of `out`. A token's row
// has `stride` values. `residual` is laid out like `out`, and is added unless it is null.
void store_sums(const float* sums, int rows, std::span<const int> tokens, size_t stride, const float* residual,
                float* out) {
  for (size_t t = 0; t < tokens.size(); t++) {
    for (int top = 0; top < rows; top += kStripRows) {
      const size_t at = tokens[t] * stride + top;
      const float* __restrict from = sums + top * tokens.size() + t * kStripRows;
      const int count = std::min(kStripRows, rows - top);
      if (residual) for (int r = 0; r < count; r++) out[at + r] = from[r] + residual[at + r];
      else if (count == kStripRows) std::memcpy(out + at, from, kStripRows * sizeof *from);
      else std::copy_n(from, count, out + at);
    }
  }
}

// Rounds each group of `x` to 8 bits in place, and writes what is left over to `rest`.
void split(float* x, size_t n_cols, float* rest) {
  constexpr float kRounder = 0x1.8p23f;  // Adding this rounds to an integer.
  for (size_t first = 0; first < n_cols; first += kGroup) {
    const size_t last = std::min(first + kGroup, n_cols);
    float largest = 1e-30f;
    for (size_t i = first; i < last; i++) largest = std::max(largest, std::abs(x[i]));
    const float scale = largest / 127, inverse = 127 / largest;
    for (size_t i = first; i < last; i++) {
      const float rounded = (x[i] * inverse + kRounder - kRounder) * scale;
      rest[i] = x[i] - rounded, x[i] = rounded;
    }
  }
}

}  // namespace

void Ops::ExpertBatch::multiply(const Matrix& m, int first, int last, float* out) const {
  m.multiply(first, last, expert, x, out);
  for (size_t i = 0; terms == 2 && i < size_t(last - first) * x.tokens / 2; i++) {
    const float* pair = out + 2 * i * kStripRows;
    for (int r = 0; r < kStripRows; r++) out[i * kStripRows + r] = pair[r] + pair[kStripRows + r];
  }
}

void Ops::embed(const Projection& table, const uint32_t* tokens, int count, float* out) {
  const Timed timed{*this, &table};
  const Matrix& m = table.matrices[0];
  pool_.for_each(count, [&](int t, int) {
    float* row = out + size_t(t) * table.n_cols;
    // Token ids are lazy MLX values, so they cannot be checked any earlier.
    if (tokens[t] >= uint32_t(m.rows)) std::fill_n(row, table.n_cols, NAN);
    else m.dequantize(tokens[t], table.n_cols, row);
  });
}

// Groups the inputs by expert, then normalizes and quantizes them. `repeats` consecutive assignments share a row of x.
void Ops::prepare_inputs(const float* x, int count, Norm norm, const Projection& p, Route route, int repeats) {
  const size_t inputs = size_t(count) * route.top_k, n_cols = p.n_cols, row_panels = divide_up(n_cols, kPanel);
  const auto expert = [&](int i) { return route.experts ? std::min<size_t>(route.experts[i], p.experts - 1) : 0; };
  const bool quantized = std::ranges::any_of(p.matrices, [](auto& m) { return m.format->block_values > 1; });
  const bool copied = norm.weight || route.experts || p.terms > 1;
  const size_t input_values = p.terms * n_cols, input_panels = p.terms * row_panels;
  float* normed = normed_.get<float>(copied ? inputs * input_values : 0);
  Q8Activations* panels = panels_.get<Q8Activations>(inputs * input_panels);
  assignments_.resize(inputs), batch_of_input_.resize(inputs), expert_batches_.clear();
  std::iota(assignments_.begin(), assignments_.end(), 0);
  if (route.experts) std::ranges::sort(assignments_, {}, [&](int i) { return std::pair(expert(i), i); });
  for (size_t i = 0; i < inputs; i++) {
    if (i == 0 || expert(assignments_[i]) != expert_batches_.back().expert) {
      const Activations empty{0, p.n_cols, (copied ? normed : x) + i * input_values, panels + i * input_panels};
      expert_batches_.push_back({empty, expert(assignments_[i]), &assignments_[i], p.terms});
    }
    expert_batches_.back().x.tokens += p.terms;
    batch_of_input_[i] = int(expert_batches_.size()) - 1;
  }
  pool_.for_each(int(inputs), [&](int i, int) {
    const float* from = x + assignments_[i] / repeats * n_cols;
    float* to = copied ? normed + i * input_values : nullptr;
    if (norm.weight) isa.rms_norm(from, norm.weight, p.n_cols, norm.epsilon, to);
    else if (copied) std::copy_n(from, n_cols, to);
    if (p.terms == 2) split(to, n_cols, to + n_cols);
    const ExpertBatch& batch = expert_batches_[batch_of_input_[i]];
    for (int term = 0; quantized && term < p.terms; term++)
      isa.quantize(batch.x, int(&assignments_[i] - batch.assignments) * p.terms + term);
  });
}

// Multiplies `p` by the inputs of the last `prepare_inputs`, and adds `residual` unless it is null.
void Ops::multiply(const Projection& p, const float* residual, float* out) {
  const int item_strips = strips_per_item(p, expert_batches_.size(), assignments_.size(), pool_.threads());
  int items = 0;
  for (const Matrix& m : p.matrices) items += divide_up(m.strips(), item_strips);
  pool_.for_each(items * int(expert_batches_.size()), [&](int item, int thread) {
    const ExpertBatch& batch = expert_batches_[item / items];
    const Matrix* m = p.matrices.data();
    size_t column = 0;
    item %= items;
    for (; item >= divide_up(m->strips(), item_strips); m++)
      item -= divide_up(m->strips(), item_strips), column += m->rows;
    const int first = item * item_strips, last = std::min(first + item_strips, m->strips()), top = first * kStripRows;
    float* sums = per_thread_[thread].get<float>(size_t(item_strips) * batch.x.tokens * kStripRows);
    batch.multiply(*m, first, last, sums);
    store_sums(sums, std::min(item_strips * kStripRows, m->rows - top), batch.outputs(), p.rows,
               residual ? residual + column + top : nullptr, out + column + top);
  });
}

void Ops::norm_linear(const float* x, int count, Norm norm, const Projection& p, float* out) {
  const Timed timed{*this, &p};
  prepare_inputs(x, count, norm, p, {}, 1);
  multiply(p, nullptr, out);
}

// Picks the top-k experts. Ties go to the earlier expert. With a NaN score, the ids stay valid and the weights are NaN.
void Ops::route(const float* x, int count, const Router& router, uint32_t* experts, float* weights) {
  const Timed timed{*this, router.matrix};
  const int n_experts = router.matrix->rows, top_k = router.top_k;
  float* projected = projected_.get<float>(size_t(count) * n_experts);
  prepare_inputs(x, count, router.norm, *router.matrix, {}, 1);
  multiply(*router.matrix, nullptr, projected);
  pool_.for_each(count, [&](size_t t, int) {
    float *scores = projected + t * n_experts, *probs = weights + t * top_k, total = 0;
    for (int e = 0; e < n_experts; e++) {
      scores[e] = scores[e] * router.logit_scale + (router.bias ? router.bias[e] : 0);
      total += scores[e] * 0;
    }
    const float max_score = *std::max_element(scores, scores + n_experts);
    for (int i = 0; i < top_k; i++) {
      float* best = std::max_element(scores, scores + n_experts);
      experts[t * top_k + i] = uint32_t(best - scores);
      total += probs[i] = std::exp(std::exchange(*best, -INFINITY) - max_score);
    }
    for (int i = 0; i < top_k; i++)
      probs[i] = probs[i] / total * (router.scales ? router.scales[experts[t * top_k + i]] : 1);
  });
}

void Ops::glu(const float* x, int count, const Glu& glu, Route route, float* out) {
  const Timed timed{*this, glu.gate_up};
  const Projection& p = *glu.gate_up;
  prepare_inputs(x, count, glu.norm, p, route, route.top_k);
  const int strips = p.matrices[0].strips(), n_cols = p.matrices[0].rows;
  const int item_strips = strips_per_item(p, expert_batches_.size(), assignments_.size(), pool_.threads());
  const int items = divide_up(strips, item_strips);
  pool_.for_each(items * int(expert_batches_.size()), [&](int item, int thread) {
    const ExpertBatch& batch = expert_batches_[item / items];
    const int first = item % items * item_strips, last = std::min(first + item_strips, strips);
    const int top = first * kStripRows, rows = std::min(item_strips * kStripRows, n_cols - top);
    const int tokens = int(batch.outputs().size());
    const size_t size = size_t(last - first) * tokens * kStripRows;
    float* sums = per_thread_[thread].get<float>((1 + p.terms) * size);  // The gate's, then the up projection's.
    for (int i = 0; i < 2; i++) {
      float* to = sums + i * size;
      batch.multiply(p.matrices[i], first, last, to);
      for (int row = 0; glu.bias && row < rows; row += kStripRows) {
        const float* bias = glu.bias + (2 * batch.expert + i) * n_cols + top + row;
        for (int t = 0; t < tokens; t++, to += kStripRows) {
          for (int r = 0; r < std::min(kStripRows, rows - row); r++) to[r] += bias[r];
        }
      }
    }
    isa.activate(glu.activation, sums, sums + size, size, sums);
    store_sums(sums, rows, batch.outputs(), n_cols, nullptr, out + top);
  });
}

void Ops::out_proj_add(const float* x, int count, const OutProj& proj, Route route, const float* residual, float* out) {
  const Timed timed{*this, proj.matrix};
  const Projection& p = *proj.matrix;
  prepare_inputs(x, count, {}, p, route, 1);
  if (!route.weights && !proj.bias && !proj.norm.weight) return multiply(p, residual, out);
  const size_t rows = p.rows;
  float* products = projected_.get<float>(assignments_.size() * rows);
  multiply(p, nullptr, products);
  pool_.for_each(count, [&](size_t t, int) {
    float* sum = out + t * rows;
    std::fill_n(sum, rows, 0.0f);
    for (size_t assignment = t * route.top_k; assignment < (t + 1) * route.top_k; assignment++) {
      float* product = products + assignment * rows;
      const size_t expert = route.experts ? std::min<size_t>(route.experts[assignment], p.experts - 1) : 0;
      if (proj.bias) for (size_t r = 0; r < rows; r++) product[r] += proj.bias[expert * rows + r];
      const float weight = route.weights ? route.weights[assignment] : 1;
      for (size_t r = 0; r < rows; r++) sum[r] += weight * product[r];
    }
    if (proj.norm.weight) isa.rms_norm(sum, proj.norm.weight, p.rows, proj.norm.epsilon, sum);
    for (size_t r = 0; r < rows; r++) sum[r] += residual[t * rows + r];
  });
}

void Ops::mlp(const float* x, int count, const Router* router, const Glu& gated, const OutProj& proj,
              const float* residual, float* out) {
  Route routing{router ? router->top_k : 1};
  const size_t assignments = size_t(count) * routing.top_k, n_cols = proj.matrix->n_cols;
  float *weights = weights_.get<float>(assignments), *hidden = hidden_.get<float>(assignments * n_cols);
  if (router) {
    uint32_t* experts = experts_.get<uint32_t>(assignments);
    route(x, count, *router, experts, weights);
    routing.experts = experts, routing.weights = weights;
  }
  glu(x, count, gated, routing, hidden);
  if (gated.shared_expert_gate) {
    norm_linear(x, count, gated.norm, *gated.shared_expert_gate, weights);
    for (size_t t = 0; t < size_t(count); t++) {
      const float gate = 1 / (1 + std::exp(-weights[t]));
      for (size_t i = 0; i < n_cols; i++) hidden[t * n_cols + i] *= gate;
    }
  }
  out_proj_add(hidden, count, proj, routing, residual, out);
}

}  // namespace md
