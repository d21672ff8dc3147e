// The operations of a layer, threaded. They trust their arguments: module.cpp checks every size.
// Each output is computed by one thread in a fixed order, so results do not depend on the thread count.
#pragma once

#include <memory>
#include <vector>

#include "isa.h"
#include "pool.h"

namespace md {

struct Matrix {
  const Format* format;
  const uint8_t* data;
  int rows;
};

// Matrices that read the same input. Their outputs lie side by side.
struct Projection {
  std::vector<Matrix> matrices;
  int width = 0, rows = 0;

  size_t row_bytes(const Matrix& m) const { return size_t(width) / m.format->block_values * m.format->block_bytes; }
};

struct Architecture {
  int heads, kv_heads, head_size;
  float norm_epsilon;
  bool rope_halves;
  std::vector<float> rope_frequencies;
};

// `count` tokens from position `start` on, and a float16 cache of shape (2, kv_heads, capacity, head_size).
struct Window {
  int start, count, capacity;
  uint16_t* cache;
};

// Any of these may be null.
struct HeadWeights {
  const float *bias, *q_norm, *k_norm;
};

// Uninitialised memory that only grows.
class Scratch {
 public:
  template <class T> T* get(size_t count) {
    const size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line);
    if (lines > lines_) {
      data_.reset(new Line[lines]);
      lines_ = lines;
    }
    return reinterpret_cast<T*>(data_.get());
  }

 private:
  struct alignas(64) Line { char bytes[64]; };
  std::unique_ptr<Line[]> data_;
  size_t lines_ = 0;
};

class Ops {
 public:
  Ops(const Isa& isa, int threads, Architecture architecture)
      : isa(isa), architecture(std::move(architecture)), pool_(threads), own_(threads) {}

  void embed(const Projection& table, const uint32_t* tokens, int count, float* out);
  // `norm` and `residual` may be null.
  void project(const float* x, int count, const float* norm, const Projection& p, const float* residual, float* out);
  void swiglu(const float* x, int count, const float* norm, const Projection& gate_up, float* out);
  void attention(const float* x, const float* norm, const Projection& qkv, HeadWeights weights, Window window,
                 float* out);
  uint64_t read(const uint8_t* bytes, size_t count);

  const Isa& isa;
  const Architecture architecture;

 private:
  struct PerThread { Scratch tile, floats; };

  Activations prepare(const float* x, int count, const float* norm, const Projection& p);
  void multiply(const Projection& p, const Matrix& m, int top, int rows, const Activations& x, float* out,
                size_t stride, int thread);
  void place(float* qkv, int position, HeadWeights weights, const Window& window, int thread);
  void attend_one(const float* q, const Window& window, float* out);
  void attend_many(const float* qkv, size_t stride, const Window& window, float* out);

  Pool pool_;
  std::vector<PerThread> own_;
  Scratch normed_, quants_, scales_, qkv_, partial_;
};

}  // namespace md
