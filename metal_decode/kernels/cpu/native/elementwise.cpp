// The operations that read no matrix: RMSNorm, activations, softcap and the bandwidth test.
#include "ops.h"

namespace md {
namespace {

template <class Body> void in_chunks(Pool& pool, size_t count, size_t chunk, Body body) {
  pool.for_each(divide_up(count, chunk),
                [&](int item, int) { body(item * chunk, std::min(chunk, count - item * chunk)); });
}

constexpr size_t kChunkValues = 1 << 13;

}  // namespace

void Ops::rms_norm(const float* x, int count, int n_cols, Norm norm, float* out) {
  in_chunks(pool_, count, divide_up(kChunkValues, n_cols), [&](size_t first, size_t rows) {
    for (size_t at = first * n_cols; rows--; at += n_cols)
      isa.rms_norm(x + at, norm.weight, n_cols, norm.epsilon, out + at);
  });
}

void Ops::activate(Activation kind, const float* gate, const float* up, size_t count, float* out) {
  in_chunks(pool_, count, kChunkValues, [&](size_t at, int n) { isa.activate(kind, gate + at, up + at, n, out + at); });
}

void Ops::softcap(const float* x, float limit, size_t count, float* out) {
  const Timed timed{*this};
  in_chunks(pool_, count, kChunkValues, [&](size_t at, int n) { isa.softcap(x + at, limit, n, out + at); });
}

uint64_t Ops::read(const uint8_t* bytes, size_t count) {
  std::atomic<uint64_t> sum = 0;
  in_chunks(pool_, count, 1 << 22, [&](size_t at, size_t size) { sum += isa.read(bytes + at, size); });
  return sum;
}

}  // namespace md
