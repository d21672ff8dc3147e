// The operations of a layer, threaded. They trust their arguments: module.cpp checks every size.
// Each output is computed by one thread in a fixed order, so results do not depend on the thread count.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "isa.h"
#include "memory.h"
#include "pool.h"

namespace md {

struct Matrix {
  const Format* format;
  std::shared_ptr<uint8_t> data;
  int rows;
  size_t row_bytes;

  int strips() const { return (rows + kStripRows - 1) / kStripRows; }
  uint8_t* strip(size_t index) const { return data.get() + index * kStripRows * row_bytes; }
};

// Matrices that read the same input. Their outputs lie side by side.
struct Projection {
  std::vector<Matrix> matrices;
  int width = 0, rows = 0;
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

// `count` tokens of one sequence from position `start` on, and its float16 cache: for each KV head, `capacity` keys;
// then the values likewise.
struct Window {
  int start, count, capacity;
  uint16_t* cache;
};

struct Heads {
  const Geometry& geometry;
  const float* bias;  // Or null.
  Norm q_norm, k_norm;
};

// A stretch of the steady clock, which is Python's `perf_counter_ns` too.
using Event = std::pair<int64_t, int64_t>;

inline int64_t now_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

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
  Scratch between;  // For what one operation hands to the next.
  std::optional<std::vector<Event>> events;  // While there is a list, each operation is added to it.

 private:
  struct Timed {
    Ops& ops;
    const int64_t start_ns = ops.events ? now_ns() : 0;
    ~Timed() {
      if (ops.events) ops.events->emplace_back(start_ns, now_ns());
    }
  };

  Activations prepare(const float* x, int count, Norm norm, const Projection& p);
  void place(float* qkv, size_t stride, const Heads& heads, const Window& window);
  void attend(const float* qkv, size_t stride, const Geometry& geometry, const Window& window, float* out);

  Pool pool_;
  std::vector<Scratch> own_;  // One for each thread.
  Scratch normed_, panels_, qkv_, shared_;
};

}  // namespace md
