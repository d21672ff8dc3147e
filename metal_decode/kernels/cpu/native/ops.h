// The operations of a layer, threaded. They trust their arguments: read_layers.h and module.cpp check every size.
// Each output is computed by one thread in a fixed order, so results do not depend on the thread count.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "isa.h"
#include "memory.h"
#include "pool.h"

namespace md {

inline int divide_up(size_t a, size_t b) { return int((a + b - 1) / b); }

// Or a stack of them, one for each expert.
struct Matrix {
  const Format* format;
  std::shared_ptr<uint8_t> data;
  int rows;
  size_t row_bytes;

  int strips() const { return divide_up(rows, kStripRows); }
  uint8_t* strip(size_t index, size_t expert = 0) const {
    return data.get() + (expert * strips() + index) * kStripRows * row_bytes;
  }
};

// Matrices that read the same input. Their outputs lie side by side.
struct Projection {
  std::vector<Matrix> matrices;
  int n_cols = 0, rows = 0, experts = 1;
};

// The parts of layers.py. A null pointer is an absent part.

struct Norm {
  const float* weight = nullptr;
  float epsilon = 0;
};

struct Attention {
  int heads, kv_heads, head_dim;
  float scale;
  const float* frequencies;
  int pairs;
  bool neox;
  float attn_factor;
  int window;
  bool has_k, has_v, gated;
  float query_scale_growth;
  int query_scale_period;
  const Projection* qkv;
  const float *bias, *sinks;
  Norm norm, q_norm, k_norm, v_norm;
};

struct DeltaNet {
  int key_heads, value_heads, head_dim, conv_kernel;
  const float *convolution, *ssm_a, *dt_bias;  // The convolution is (taps, channels).
  Norm unit, out_norm;  // The first gives a head the length 1.

  int out_dim() const { return value_heads * head_dim; }
  int channels() const { return 2 * key_heads * head_dim + out_dim(); }
  int rows() const { return channels() + out_dim() + 2 * value_heads; }
};

struct OutProj {
  const Projection* matrix;
  const float* bias;
  Norm norm;
};

struct Router {
  const Projection* matrix;
  Norm norm;
  int top_k;
  float logit_scale;
  const float *bias, *scales;
};

struct Glu {
  const Projection *gate_up, *shared_expert_gate;
  Norm norm;
  Activation activation;
  const float* bias;
};

// (tokens, used) of each. By default, every token takes the one matrix that there is.
struct Route {
  int top_k = 1;
  const uint32_t* experts = nullptr;
  const float* weights = nullptr;
};

// `count` tokens of one sequence from position `start` on, and its float16 cache: for each KV head, `capacity` keys;
// then the values likewise. A position past the capacity wraps around.
struct SeqSlice {
  int start, count, capacity;
  uint16_t* cache;
};

// A delta net's matrices, and the latest inputs of its convolution.
struct DeltaState {
  float *matrices, *tail;
};

// The address of the matrix that an operation read, or 0; and its stretch of the steady clock, which is Python's
// `perf_counter_ns` too.
using Event = std::tuple<uintptr_t, int64_t, int64_t>;

inline int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Ops {
 public:
  Ops(const Isa& isa, int threads) : isa(isa), pool_(threads), per_thread_(threads) {}

  // matmul.cpp
  void embed(const Projection& table, const uint32_t* tokens, int count, float* out);
  void norm_linear(const float* x, int count, Norm norm, const Projection& p, float* out);
  void route(const float* x, int count, const Router& router, uint32_t* experts, float* weights);
  void glu(const float* x, int count, const Glu& glu, Route route, float* out);
  void out_proj_add(const float* x, int count, const OutProj& proj, Route route, const float* residual, float* out);
  void mlp(const float* x, int count, const Router* router, const Glu& glu, const OutProj& proj, const float* residual,
            float* out);
  // attention.cpp. The runs' tokens lie end to end in `x`. With an end, the result is joined to `x`.
  void attention(const float* x, int count, const Attention& a, std::span<const SeqSlice> seqs, const OutProj* proj, float* out);
  // gated_delta.cpp
  void gated_delta_update(const float* rows, int count, const DeltaNet& net, DeltaState before, DeltaState after, float* out);
  // elementwise.cpp
  void rms_norm(const float* x, int count, int n_cols, Norm norm, float* out);
  void activate(Activation kind, const float* gate, const float* up, size_t count, float* out);
  void softcap(const float* x, float limit, size_t count, float* out);
  uint64_t read(const uint8_t* bytes, size_t count);

  const Isa& isa;
  std::optional<std::vector<Event>> events;  // While there is a list, each operation is added to it.

 private:
  struct Timed {
    Ops& ops;
    const Projection* matrix = nullptr;
    const int64_t start_ns = ops.events ? now_ns() : 0;
    ~Timed() {
      if (ops.events) ops.events->emplace_back(uintptr_t(matrix), start_ns, now_ns());
    }
  };

  // The inputs that one expert takes, and the row of the output for each.
  struct ExpertBatch {
    Activations x;
    size_t expert;
    const int* assignments;
  };

  void prepare(const float* x, int count, Norm norm, const Projection& p, Route route, int sharing);
  void multiply(const Projection& p, const float* residual, float* out);
  void rope_and_store_kv(float* qkv, const Attention& a, const SeqSlice& seq);
  void attend(const float* qkv, const Attention& a, const SeqSlice& seq, float* out);

  Pool pool_;
  std::vector<Scratch> per_thread_;  // One for each thread.
  std::vector<ExpertBatch> expert_batches_;
  std::vector<int> assignments_, batch_of_input_;
  Scratch normed_, panels_, projected_, shared_, hidden_, experts_, weights_;
};

}  // namespace md
