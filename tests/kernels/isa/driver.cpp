// Runs the cpu kernels' operations on one instruction set, without Python or MLX. It writes float32s to stdout.
//   driver detect
//   driver products TYPE ROWS COLUMNS TOKENS WIDTH...   stdin has any codebook, the file's rows, and the activations
//   driver logits f16|q8_0 HEAD_DIM QUERIES_PER_KV_HEAD THREADS WIDTH...
// Each WIDTH repeats the work in passes of that many tokens.
#include <cstdio>
#include <cstring>
#include <deque>
#include <random>
#include <string>

#include "cpu_features.h"
#include "ops.h"

using namespace md;

extern const Isa tested_isa;  // The linker makes this an alias of one instruction set's table.

namespace {

Arena arena;

void write(const std::vector<float>& values) { fwrite(values.data(), sizeof(float), values.size(), stdout); }

template <class T> std::vector<T> read(size_t count) {
  std::vector<T> values(count);
  if (fread(values.data(), sizeof(T), count, stdin) != count) exit(2);
  return values;
}

// Appends a matrix to `p`. `rows_of(bytes)` returns one expert's rows, as a file stores them.
template <class Rows> void add_matrix(Projection& p, const std::string& type, int rows, Rows rows_of) {
  const Format* format = tested_isa.formats;
  while (type != format->name) format++;
  Matrix m{format, nullptr, rows, size_t(p.n_cols) / format->block_values * format->block_bytes};
  m.codebook = read<uint32_t>(format->codebook_entries);
  m.data = arena.allocate(p.experts * m.expert_bytes());
  for (int expert = 0; expert < p.experts; expert++) {
    const std::vector<uint8_t> bytes = rows_of(rows * m.row_bytes);
    m.pack(bytes.data(), rows, p.n_cols, 0, expert);
  }
  p.matrices.push_back(m), p.rows += rows;
}

// Writes the dequantized matrix, and then its product with the activations for each width.
void products(const std::string& type, int rows, int n_cols, int tokens, const std::vector<int>& widths) {
  Ops ops(tested_isa, 1);
  Projection p{.n_cols = n_cols};
  add_matrix(p, type, rows, read<uint8_t>);
  const std::vector<float> x = read<float>(tokens * n_cols);
  std::vector<float> out(n_cols);
  for (uint32_t row = 0; row < uint32_t(rows); row++) ops.embed(p, &row, 1, out.data()), write(out);
  for (const int width : widths) {
    out.assign(tokens * rows, 0);
    for (int t = 0; t < tokens; t += width)
      ops.norm_linear(&x[t * n_cols], std::min(width, tokens - t), {}, p, &out[t * rows]);
    write(out);
  }
}

// Seeded weights. The standard fixes the generator's output, and no floating-point distribution is used.
class RandomWeights {
 public:
  const float* vector(int count, float middle) {
    auto& values = vectors_.emplace_back(count);
    for (float& value : values) value = middle + (int(random_() % 257) - 128) / 512.0f;
    return values.data();
  }

  Norm norm(int count) { return {vector(count, 1), 1e-5f}; }

  // Q8_0 where the columns allow it, and otherwise F16.
  const Projection* matrix(int rows, int n_cols, int count = 1, int experts = 1) {
    Projection& p = projections_.emplace_back(Projection{.n_cols = n_cols, .experts = experts});
    const bool is_quantized = n_cols % kGroup == 0;
    while (count--) {
      add_matrix(p, is_quantized ? "Q8_0" : "F16", rows, [&](size_t size) {
        std::vector<uint8_t> bytes(size);
        for (uint8_t& byte : bytes) byte = random_();
        for (size_t at = 1; at < size; at += is_quantized ? 34 : 2)  // The high byte of each float16.
          bytes[at] = (bytes[at] & 0x83) | (is_quantized ? 0x14 : 0x2c);
        return bytes;
      });
    }
    return &p;
  }

 private:
  std::mt19937 random_;
  std::deque<std::vector<float>> vectors_;
  std::deque<Projection> projections_;
};

// Writes the logits of a small model that has every kind of layer, for a text that crosses a tile of the KV cache.
void logits(CacheType type, int head_dim, int n_rep, int threads, const std::vector<int>& widths) {
  constexpr int kTokens = 272, kHidden = 64, kVocabulary = 37, kKvHeads = 2, kExperts = 3;
  const int heads = kKvHeads * n_rep, state_dim = (head_dim + 7) / 8 * 8;
  Ops ops(tested_isa, threads);
  RandomWeights w;
  const Projection* table = w.matrix(kVocabulary, kHidden);
  Attention full{.heads = heads, .kv_heads = kKvHeads, .head_dim = head_dim, .scale = 0.5f,
                 .frequencies = w.vector(head_dim / 2, 0.3f), .pairs = head_dim / 2, .attn_factor = 1, .has_k = true,
                 .has_v = true, .qkv = w.matrix((heads + 2 * kKvHeads) * head_dim, kHidden), .norm = w.norm(kHidden)};
  Attention sliding = full;
  sliding.neox = true, sliding.window = 21, sliding.sinks = w.vector(heads, 0);
  sliding.q_scale_growth = 0.1f, sliding.q_scale_period = 1;
  sliding.q_norm = w.norm(head_dim), sliding.k_norm = w.norm(head_dim);
  const OutProj o_proj{w.matrix(kHidden, heads * head_dim)}, ssm_out{w.matrix(kHidden, state_dim)};
  const DeltaNet net{1, 1, state_dim, 2, w.vector(2 * 3 * state_dim, 0.5f), w.vector(1, -0.5f), w.vector(1, 0),
                     {w.vector(state_dim, 0), 1e-5f}, w.norm(state_dim)};
  const Projection* ssm_in = w.matrix(net.rows(), kHidden);
  const Router router{w.matrix(kExperts, kHidden), full.norm, 2, 1};
  Glu glu{w.matrix(40, kHidden, 2, kExperts), nullptr, full.norm};
  const OutProj down{w.matrix(kHidden, 40, 1, kExperts)};

  for (const int width : widths) {
    std::vector<uint8_t> caches[2];
    for (auto& cache : caches) cache.resize(2 * kKvHeads * kTokens / kKeyBlock * kv_block_bytes(type, head_dim));
    std::vector<float> states[2];
    for (auto& state : states) state.resize(state_dim * state_dim + net.channels());
    const auto state = [&](int i) { return DeltaState{&states[i][0], &states[i][state_dim * state_dim]}; };
    for (int start = 0; start < kTokens; start += width) {
      const int count = std::min(width, kTokens - start);
      std::vector<uint32_t> ids(count);
      for (int t = 0; t < count; t++) ids[t] = (start + t) * (start + t) / 3 % kVocabulary;
      std::vector<float> x(count * kHidden), y = x, rows(count * net.rows()), heads_out(count * state_dim);
      ops.embed(*table, ids.data(), count, x.data());
      for (const int layer : {0, 1}) {
        const SeqSlice seq{start, count, kTokens, type, caches[layer].data()};
        ops.attention(x.data(), count, layer ? full : sliding, {&seq, 1}, &o_proj, y.data()), x.swap(y);
      }
      ops.norm_linear(x.data(), count, full.norm, *ssm_in, rows.data());
      ops.gated_delta_update(rows.data(), count, net, state(0), state(1), heads_out.data()), states[0].swap(states[1]);
      ops.out_proj_add(heads_out.data(), count, ssm_out, {}, x.data(), y.data()), x.swap(y);
      for (const Activation kind : {Activation::kSilu, Activation::kGelu, Activation::kSwigluOai}) {
        glu.activation = kind;
        ops.mlp(x.data(), count, &router, glu, down, x.data(), y.data()), x.swap(y);
      }
      std::vector<float> raw(count * kVocabulary), capped = raw;
      ops.norm_linear(x.data(), count, full.norm, *table, raw.data());
      ops.softcap(raw.data(), 5, raw.size(), capped.data());
      write(capped);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string command = argv[1];
  const auto number = [&](int i) { return std::stoi(argv[i]); };
  const auto cache_type = [&](int i) { return strcmp(argv[i], "q8_0") ? CacheType::kF16 : CacheType::kQ8_0; };
  const auto numbers_from = [&](int i) {
    std::vector<int> numbers;
    for (; i < argc; i++) numbers.push_back(number(i));
    return numbers;
  };
  if (command == "products") products(argv[2], number(3), number(4), number(5), numbers_from(6));
  else if (command == "logits") logits(cache_type(2), number(3), number(4), number(5), numbers_from(6));
  else for (const std::string& name : supported_instruction_sets()) puts(name.c_str());
}
