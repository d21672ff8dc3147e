// The operations that are matrix products, of one matrix or of chosen experts.
#include <cmath>
#include <numeric>

#include "ops.h"

namespace md {
namespace {

// Long runs of weights stream best, and the last item to finish keeps every other thread waiting.
int strips_per_item(const Projection& p, size_t experts, size_t inputs, int threads) {
  const size_t row_bytes = p.matrices[0].row_bytes, tokens = divide_up(inputs, experts);
  const size_t share = experts * p.rows * row_bytes / (32 * threads * tokens);
  return divide_up(std::clamp<size_t>(share, 32 << 10, 256 << 10), kStripRows * row_bytes);
}

}  // namespace

void Ops::embed(const Projection& table, const uint32_t* tokens, int count, float* out) {
  const Timed timed{*this, &table};
  const Matrix& m = table.matrices[0];
  pool_.for_each(count, [&](int t, int) {
    float* row = out + size_t(t) * table.width;
    // Tokens are lazy values, so this is the first place where one can be checked.
    if (tokens[t] >= uint32_t(m.rows)) std::fill_n(row, table.width, NAN);
    else m.format->dequantize(m.strip(tokens[t] / kStripRows), tokens[t] % kStripRows, table.width, row);
  });
}

// Sorts the inputs into a share for each expert. So many of the route's places in a row read the same row of `x`.
void Ops::prepare(const float* x, int count, Norm norm, const Projection& p, Route route, int sharing) {
  const size_t inputs = size_t(count) * route.used, width = p.width, panels_each = divide_up(width, kPanel);
  const auto expert = [&](int place) {
    return route.experts ? std::min<size_t>(route.experts[place], p.experts - 1) : 0;
  };
  const bool quantized = std::ranges::any_of(p.matrices, [](auto& m) { return m.format->block_values > 1; });
  const bool copied = norm.weight || route.experts;
  float* normed = normed_.get<float>(copied ? inputs * width : 0);
  Panel* panels = panels_.get<Panel>(inputs * panels_each);
  places_.resize(inputs), owners_.resize(inputs), shares_.clear();
  std::iota(places_.begin(), places_.end(), 0);
  if (route.experts) std::ranges::sort(places_, {}, [&](int place) { return std::pair(expert(place), place); });
  for (size_t i = 0; i < inputs; i++) {
    if (i == 0 || expert(places_[i]) != shares_.back().expert) {
      const Activations none{0, p.width, (copied ? normed : x) + i * width, panels + i * panels_each};
      shares_.push_back({none, expert(places_[i]), &places_[i]});
    }
    shares_.back().x.tokens++;
    owners_[i] = int(shares_.size()) - 1;
  }
  pool_.for_each(int(inputs), [&](int i, int) {
    const float* from = x + places_[i] / sharing * width;
    if (norm.weight) isa.rms_norm(from, norm.weight, p.width, norm.epsilon, normed + i * width);
    else if (copied) std::copy_n(from, width, normed + i * width);
    const Share& share = shares_[owners_[i]];
    if (quantized) isa.quantize(share.x, int(&places_[i] - share.places));
  });
}

// Of what was prepared. `residual` may be null.
void Ops::multiply(const Projection& p, const float* residual, float* out) {
  const int height = strips_per_item(p, shares_.size(), places_.size(), pool_.threads());
  int items = 0;
  for (const Matrix& m : p.matrices) items += divide_up(m.strips(), height);
  pool_.for_each(items * int(shares_.size()), [&](int item, int thread) {
    const Share& share = shares_[item / items];
    const Matrix* m = p.matrices.data();
    size_t column = 0;
    item %= items;
    for (; item >= divide_up(m->strips(), height); m++) item -= divide_up(m->strips(), height), column += m->rows;
    float* sums = own_[thread].get<float>(size_t(share.x.tokens) * kStripRows);
    for (int strip = item * height; strip < std::min((item + 1) * height, m->strips()); strip++) {
      m->format->multiply(m->strip(strip, share.expert), share.x, sums);
      const int top = strip * kStripRows, rows = std::min(kStripRows, m->rows - top);
      for (int t = 0; t < share.x.tokens; t++) {
        const size_t at = size_t(share.places[t]) * p.rows + column + top;
        const float* own = sums + t * kStripRows;
        if (residual) for (int r = 0; r < rows; r++) out[at + r] = own[r] + residual[at + r];
        else std::copy_n(own, rows, out + at);
      }
    }
  });
}

void Ops::project(const float* x, int count, Norm norm, const Projection& p, float* out) {
  const Timed timed{*this, &p};
  prepare(x, count, norm, p, {}, 1);
  multiply(p, nullptr, out);
}

// Of equal scores, the earlier expert wins. A NaN leaves the choice in range, and reaches the weights.
void Ops::route(const float* x, int count, const Router& router, uint32_t* experts, float* weights) {
  const Timed timed{*this, router.matrix};
  const int all = router.matrix->rows, used = router.used;
  float* projected = projected_.get<float>(size_t(count) * all);
  prepare(x, count, router.norm, *router.matrix, {}, 1);
  multiply(*router.matrix, nullptr, projected);
  pool_.for_each(count, [&](size_t t, int) {
    float *scores = projected + t * all, *own = weights + t * used, total = 0;
    for (int e = 0; e < all; e++) {
      scores[e] = scores[e] * router.gain + (router.bias ? router.bias[e] : 0);
      total += scores[e] * 0;
    }
    const float peak = *std::max_element(scores, scores + all);
    for (int i = 0; i < used; i++) {
      float* best = std::max_element(scores, scores + all);
      experts[t * used + i] = uint32_t(best - scores);
      total += own[i] = std::exp(std::exchange(*best, -INFINITY) - peak);
    }
    for (int i = 0; i < used; i++) own[i] = own[i] / total * (router.scales ? router.scales[experts[t * used + i]] : 1);
  });
}

void Ops::glu(const float* x, int count, const Glu& glu, Route route, float* out) {
  const Timed timed{*this, glu.gate_up};
  const Projection& p = *glu.gate_up;
  prepare(x, count, glu.norm, p, route, route.used);
  const int strips = p.matrices[0].strips(), width = p.matrices[0].rows;
  const int height = strips_per_item(p, shares_.size(), places_.size(), pool_.threads()),
            items = divide_up(strips, height);
  pool_.for_each(items * int(shares_.size()), [&](int item, int thread) {
    const Share& share = shares_[item / items];
    const int first = item % items * height, own = std::min(height, strips - first), size = share.x.tokens * kStripRows;
    float* sums = own_[thread].get<float>(2 * size_t(own) * size);
    for (int i = 0; i < 2 * own; i++) {
      const Matrix& m = p.matrices[i / own];
      const int top = (first + i % own) * kStripRows;
      float* to = sums + size_t(i) * size;
      m.format->multiply(m.strip(top / kStripRows, share.expert), share.x, to);
      if (!glu.bias) continue;
      const float* bias = glu.bias + (2 * share.expert + i / own) * width + top;
      for (int at = 0; at < size; at += kStripRows) {
        for (int r = 0; r < std::min(kStripRows, width - top); r++) to[at + r] += bias[r];
      }
    }
    isa.activate(glu.activation, sums, sums + size_t(own) * size, own * size, sums);
    for (int top = first * kStripRows; top < (first + own) * kStripRows; top += kStripRows) {
      for (int t = 0; t < share.x.tokens; t++, sums += kStripRows) {
        std::copy_n(sums, std::min(kStripRows, width - top), out + size_t(share.places[t]) * width + top);
      }
    }
  });
}

void Ops::join(const float* x, int count, const End& end, Route route, const float* residual, float* out) {
  const Timed timed{*this, end.matrix};
  const Projection& p = *end.matrix;
  prepare(x, count, {}, p, route, 1);
  if (!route.weights && !end.bias && !end.norm.weight) return multiply(p, residual, out);
  const size_t rows = p.rows;
  float* products = projected_.get<float>(places_.size() * rows);
  multiply(p, nullptr, products);
  pool_.for_each(count, [&](size_t t, int) {
    float* sum = out + t * rows;
    std::fill_n(sum, rows, 0.0f);
    for (size_t place = t * route.used; place < (t + 1) * route.used; place++) {
      float* own = products + place * rows;
      const size_t expert = route.experts ? std::min<size_t>(route.experts[place], p.experts - 1) : 0;
      if (end.bias) for (size_t r = 0; r < rows; r++) own[r] += end.bias[expert * rows + r];
      const float weight = route.weights ? route.weights[place] : 1;
      for (size_t r = 0; r < rows; r++) sum[r] += weight * own[r];
    }
    if (end.norm.weight) isa.rms_norm(sum, end.norm.weight, p.rows, end.norm.epsilon, sum);
    for (size_t r = 0; r < rows; r++) sum[r] += residual[t * rows + r];
  });
}

void Ops::feed(const float* x, int count, const Router* router, const Glu& parts, const End& end, const float* residual,
               float* out) {
  Route chosen{router ? router->used : 1};
  const size_t places = size_t(count) * chosen.used, width = end.matrix->width;
  float *weights = weights_.get<float>(places), *hidden = hidden_.get<float>(places * width);
  if (router) {
    uint32_t* experts = experts_.get<uint32_t>(places);
    route(x, count, *router, experts, weights);
    chosen.experts = experts, chosen.weights = weights;
  }
  glu(x, count, parts, chosen, hidden);
  if (parts.share) {
    project(x, count, parts.norm, *parts.share, weights);
    for (size_t t = 0; t < size_t(count); t++) {
      const float share = 1 / (1 + std::exp(-weights[t]));
      for (size_t i = 0; i < width; i++) hidden[t * width + i] *= share;
    }
  }
  join(hidden, count, end, chosen, residual, out);
}

}  // namespace md
