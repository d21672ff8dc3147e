// The operations of a layer, threaded. They trust their arguments: module.cpp checks every size.
// Each output is computed by one thread in a fixed order, so results do not depend on the thread count.
#pragma once

#include <memory>
#include <span>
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

struct Geometry {
  int heads, kv_heads, head_size;
  float scale;
  bool rope_halves;
  std::vector<float> rope_frequencies;
};

// There is none where the weight is null.
struct Norm {
  const float* weight = nullptr;
  float epsilon = 0;
};

// `count` tokens of one sequence from position `start` on, and its float16 cache: (2, kv_heads, capacity, head_size).
struct Window {
  int start, count, capacity;
  uint16_t* cache;
};

struct Heads {
  const Geometry& geometry;
  const float* bias;  // Or null.
  Norm q_norm, k_norm;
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
  Ops(const Isa& isa, int threads) : isa(isa), pool_(threads), own_(threads) {}

  void embed(const Projection& table, const uint32_t* tokens, int count, float* out);
  // `residual` may be null.
  void project(const float* x, int count, Norm norm, const Projection& p, const float* residual, float* out);
  void swiglu(const float* x, int count, Norm norm, const Projection& gate_up, float* out);
  // The windows' tokens lie end to end in `x`.
  void attention(const float* x, int count, Norm norm, const Projection& qkv, const Heads& heads,
                 std::span<const Window> windows, float* out);
  uint64_t read(const uint8_t* bytes, size_t count);

  const Isa& isa;

 private:
  struct PerThread { Scratch tile, floats; };

  Activations prepare(const float* x, int count, Norm norm, const Projection& p);
  void multiply(const Projection& p, const Matrix& m, int top, int rows, const Activations& x, float* out,
                size_t stride, int thread);
  void place(float* qkv, int position, const Heads& heads, const Window& window, int thread);
  void attend_one(const float* q, const Geometry& geometry, const Window& window, float* out);
  void attend_many(const float* qkv, size_t stride, const Geometry& geometry, const Window& window, float* out);

  Pool pool_;
  std::vector<PerThread> own_;
  Scratch normed_, quants_, scales_, qkv_, partial_;
};

}  // namespace md
