// A layer's multithreaded operations. They trust their arguments: the code that Python calls checks every size.
// Each output is computed by one thread in a fixed order, so results do not depend on the thread count.
#pragma once

#include <cmath>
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

// glibc's log1pf rounds differently on x86 and on Arm. Its log1p for doubles, rounded to a float, is the same on both.
inline float same_log1p(double x) { return float(std::log1p(x)); }

// A packed matrix, or in an MoE layer a stack of one matrix per expert.
struct Matrix {
  const Format* format;
  std::shared_ptr<uint8_t> data;
  int rows;
  size_t row_bytes;
  std::vector<uint32_t> codebook;

  int strips() const { return divide_up(rows, kStripRows); }
  int streams() const { return format->streams; }
  size_t strip_bytes() const { return kStripRows * row_bytes; }
  size_t stream_bytes() const { return divide_up(strips(), streams()) * strip_bytes(); }
  size_t expert_bytes() const { return std::min(strips(), streams()) * stream_bytes(); }
  uint8_t* strip(size_t index, size_t expert = 0) const {
    const size_t stream = index % streams(), in_stream = index / streams();
    return data.get() + expert * expert_bytes() + stream * stream_bytes() + in_stream * strip_bytes();
  }
  // Packs `count` of the file's rows into an expert, from row `top` on, which starts a strip.
  void pack(const uint8_t* from, int count, int n_cols, int top, size_t expert) const {
    for (int r = 0; r < count; r += kStripRows, from += strip_bytes())
      format->pack(from, std::min(kStripRows, count - r), n_cols, strip((top + r) / kStripRows, expert));
  }
  // Multiplies strips [first, last) of an expert. `out` is (strips, tokens, kStripRows).
  void multiply(int first, int last, size_t expert, const Activations& x, float* out) const {
    for (int count; first < last; first += count, out += size_t(count) * x.tokens * kStripRows) {
      count = std::min(last - first, streams() - first % streams());
      format->multiply({strip(first, expert), stream_bytes(), count, codebook.data()}, x, out);
    }
  }
  void dequantize(size_t row, int n_cols, float* out) const {
    format->dequantize({strip(row / kStripRows), 0, 1, codebook.data()}, row % kStripRows, n_cols, out);
  }
};

// Matrices that read the same input. Their outputs are concatenated.
struct Projection {
  std::vector<Matrix> matrices;
  int n_cols = 0, rows = 0, experts = 1;
  // With 2, each input is multiplied as two tokens: its rounding to 8 bits, and what that rounding left over.
  int terms = 1;
};

// The next six structs mirror the dataclasses of layers.py. A null pointer stands for None.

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
  int position_offset;
  int window;
  bool has_k, has_v, gated;
  float q_scale_growth;
  int q_scale_period;
  const Projection* qkv;
  const float *bias, *sinks;
  Norm norm, q_norm, k_norm, v_norm;
};

struct DeltaNet {
  int key_heads, value_heads, head_dim, conv_kernel;
  const float *convolution, *ssm_a, *dt_bias;  // The convolution is (conv_kernel, channels).
  Norm l2_norm, out_norm;  // `l2_norm` is an RMSNorm that scales a query or a key to length 1.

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

// MoE routing: `experts` and `weights` are (tokens, top_k). The default sends every token to the only matrix.
struct Route {
  int top_k = 1;
  const uint32_t* experts = nullptr;
  const float* weights = nullptr;
};

// `count` tokens of one sequence, starting at position `start`, and its KV cache. The cache holds `capacity` keys for
// each KV head, and then as many values. Positions past the capacity wrap around.
struct SeqSlice {
  int start, count, capacity;
  CacheType type;
  uint8_t* cache;

  // Whether queries, keys and values get a Hadamard rotation, which spreads outliers before they are rounded.
  bool is_rotated() const { return type == CacheType::kQ8_0; }
  // The block that holds a position. The heads of the values follow those of the keys.
  uint8_t* block(size_t head, size_t position, size_t head_dim) const {
    return cache + (head * capacity + position % capacity) / kKeyBlock * kv_block_bytes(type, head_dim);
  }
};

// A Gated DeltaNet's recurrent state: a matrix for each value head, and the convolution's latest inputs.
struct DeltaState {
  float *matrices, *conv_state;
};

// (address of the operation's matrix or 0, start_ns, end_ns), on the same clock as Python's `perf_counter_ns`.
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
  // attention.cpp. `x` holds the sequences' tokens, concatenated. With `o_proj`, the result is x + o_proj(attention).
  void attention(const float* x, int count, const Attention& a, std::span<const SeqSlice> seqs, const OutProj* o_proj,
                 float* out);
  // gated_delta.cpp
  void gated_delta_update(const float* rows, int count, const DeltaNet& net, DeltaState before, DeltaState after,
                          float* out);
  // elementwise.cpp
  void rms_norm(const float* x, int count, int n_cols, Norm norm, float* out);
  void activate(Activation kind, const float* gate, const float* up, size_t count, float* out);
  void softcap(const float* x, float limit, size_t count, float* out);
  uint64_t read(const uint8_t* bytes, size_t count);

  const Isa& isa;
  std::optional<std::vector<Event>> events;  // While this is set, each operation appends its timing.

 private:
  struct Timed {
    Ops& ops;
    const Projection* matrix = nullptr;
    const int64_t start_ns = ops.events ? now_ns() : 0;
    ~Timed() {
      if (ops.events) ops.events->emplace_back(uintptr_t(matrix), start_ns, now_ns());
    }
  };

  // The inputs routed to one expert. An input's assignment, token * top_k + k, is also its row in the output.
  struct ExpertBatch {
    Activations x;  // It has `terms` tokens for each input.
    size_t expert;
    const int* assignments;
    int terms;
    std::span<const int> outputs() const { return {assignments, size_t(x.tokens / terms)}; }
    // Writes (strips, inputs, kStripRows) to `out`, which needs room for `terms` times that.
    void multiply(const Matrix& m, int first, int last, float* out) const;
  };

  void prepare_inputs(const float* x, int count, Norm norm, const Projection& p, Route route, int repeats);
  void multiply(const Projection& p, const float* residual, float* out);
  void rope_and_store_kv(float* qkv, const Attention& a, const SeqSlice& seq);
  void attend(const float* qkv, const Attention& a, const SeqSlice& seq, float* out);

  Pool pool_;
  std::vector<Scratch> per_thread_;
  std::vector<ExpertBatch> expert_batches_;
  std::vector<int> assignments_, batch_of_input_;
  Scratch normed_, panels_, projected_, shared_, hidden_, experts_, weights_;
};

}  // namespace md
