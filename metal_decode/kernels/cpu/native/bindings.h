// Operations on MLX arrays, bound once to their weights: passing the weights at each step would cost more than the op.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <climits>

#include "read_layers.h"

namespace md {

using OptionalRoute = std::optional<std::pair<mx::array, mx::array>>;  // Experts and weights.

// Adds the route to an operation's inputs, and returns its top_k, or 0 without a route.
inline int add_route(const OptionalRoute& route, int count, std::vector<mx::array>& inputs) {
  if (!route) return 0;
  const int top_k = route->first.shape(-1);
  inputs.push_back(checked(route->first, {count, top_k}, mx::uint32));
  inputs.push_back(checked(route->second, {count, top_k}));
  return top_k;
}

inline Route route_at(auto& data, size_t at, int top_k) {
  return top_k ? Route{top_k, static_cast<const uint32_t*>(data[at]), floats(data[at + 1])} : Route{};
}

inline mx::Shape hidden_shape(int count, int top_k, int n_cols) {
  return top_k ? mx::Shape{count, top_k, n_cols} : mx::Shape{count, n_cols};
}

struct BoundRouter : Bound<Router> {
  explicit BoundRouter(nb::handle router) : Bound(router, read_router) {}

  std::vector<mx::array> run(const mx::array& x) const {
    const int count = x.shape(0);
    auto body = [count, router = params_](Ops& ops, auto& data, float* weights) {
      ops.route(floats(data[0]), count, *router, static_cast<uint32_t*>(data[1]), weights);
    };
    const mx::Shape shape{count, params_->top_k};
    const auto outputs = mx::array::make_arrays({shape, shape}, {mx::float32, mx::uint32},
        operation(device_, std::move(body)), {checked(x, {count, params_->matrix->n_cols})});
    return {outputs[1], outputs[0]};
  }
};

struct BoundGlu : Bound<Glu> {
  explicit BoundGlu(nb::handle mlp) : Bound(mlp, read_glu) {}

  mx::array run(const mx::array& x, const OptionalRoute& route) const {
    const int count = x.shape(0);
    std::vector inputs{checked(x, {count, params_->gate_up->n_cols})};
    const int top_k = add_route(route, count, inputs);
    auto body = [count, top_k, glu = params_](Ops& ops, auto& in, float* out) {
      ops.glu(floats(in[0]), count, *glu, route_at(in, 1, top_k), out);
    };
    return lazy_op(device_, hidden_shape(count, top_k, params_->gate_up->rows / 2), std::move(inputs), std::move(body));
  }
};

struct BoundOutProj : Bound<OutProj> {
  explicit BoundOutProj(nb::handle proj) : Bound(proj, read_out_proj) {}

  mx::array run(const mx::array& x, const mx::array& residual, const OptionalRoute& route) const {
    const int count = x.shape(0), n_rows = params_->matrix->rows;
    std::vector inputs{x, checked(residual, {count, n_rows})};
    const int top_k = add_route(route, count, inputs);
    inputs[0] = checked(x, hidden_shape(count, top_k, params_->matrix->n_cols));
    auto body = [count, top_k, proj = params_](Ops& ops, auto& in, float* out) {
      ops.out_proj_add(floats(in[0]), count, *proj, route_at(in, 2, top_k), floats(in[1]), out);
    };
    return lazy_op(device_, {count, n_rows}, std::move(inputs), std::move(body));
  }
};

struct Mlp {
  std::optional<Router> router;
  Glu glu;
  OutProj down;
};

// Router, GLU and down projection as one operation, because scheduling an operation is the host's largest cost.
struct BoundMlp : Bound<Mlp> {
  explicit BoundMlp(nb::handle mlp) : Bound(mlp, read) {}

  static Mlp read(KeepAlive& owner, nb::handle source) {
    Mlp mlp{std::nullopt, read_glu(owner, source), read_out_proj(owner, source.attr("down"))};
    if (!source.attr("router").is_none()) mlp.router = read_router(owner, source.attr("router"));
    const Projection &gate_up = *mlp.glu.gate_up, &down = *mlp.down.matrix;
    require(gate_up.rows == 2 * down.n_cols && (!mlp.router || mlp.router->matrix->n_cols == gate_up.n_cols),
            "an MLP's matrices do not fit each other");
    return mlp;
  }

  mx::array run(const mx::array& x, const mx::array& residual) const {
    const int count = x.shape(0), n_rows = params_->down.matrix->rows;
    auto body = [count, mlp = params_](Ops& ops, auto& in, float* out) {
      ops.mlp(floats(in[0]), count, mlp->router ? &*mlp->router : nullptr, mlp->glu, mlp->down, floats(in[1]), out);
    };
    std::vector inputs{checked(x, {count, params_->glu.gate_up->n_cols}), checked(residual, {count, n_rows})};
    return lazy_op(device_, {count, n_rows}, std::move(inputs), std::move(body));
  }
};

struct BoundAttention : Bound<Attention> {
  explicit BoundAttention(nb::handle attention) : Bound(attention, read_attention), o_proj_(attention.attr("o_proj")) {}

  // Replaces each KV cache's `storage` with one that also holds that sequence's new tokens.
  // With `add_output`, returns x + o_proj(attention), and otherwise the attention heads alone.
  mx::array run(const mx::array& x, nb::sequence states, nb::tuple starts, nb::tuple query_lens,
                bool add_output) const {
    const Attention& a = *params_;
    std::shared_ptr<const OutProj> proj = add_output ? o_proj_.params() : nullptr;
    require(!proj || (proj->matrix->n_cols == a.heads * a.head_dim && proj->matrix->rows == a.qkv->n_cols),
            "attention's output matrix does not fit");
    const size_t n_seq = query_lens.size();
    require(nb::len(states) == n_seq && starts.size() == n_seq, "each sequence needs a KV cache and a start position");
    const int count = x.shape(0);
    std::vector<mx::array> inputs;
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    mx::SmallVector<SeqSlice, 1> seqs;
    inputs.reserve(n_seq + 1), shapes.reserve(n_seq + 1), dtypes.reserve(n_seq + 1);
    inputs.push_back(checked(x, {count, a.qkv->n_cols}));
    shapes.push_back({count, proj ? a.qkv->n_cols : a.heads * a.head_dim}), dtypes.push_back(mx::float32);
    int64_t remaining = count;
    for (size_t i = 0; i < n_seq; i++) {
      const mx::array cache = nb::cast<mx::array>(states[i].attr(storage_));
      const CacheType type = cache.dtype() == mx::int8 ? CacheType::kQ8_0 : CacheType::kF16;
      const SeqSlice seq{nb::cast<int>(starts[i]), nb::cast<int>(query_lens[i]), cache.shape(2), type, nullptr};
      const bool wraps = a.window && seq.capacity % kKvTilePositions == 0 && seq.count - 1 <= seq.capacity - a.window;
      require(seq.start >= 0 && seq.count > 0 &&
              seq.count <= (wraps ? INT_MAX - kKvTilePositions : seq.capacity) - seq.start,
              "the positions do not fit the cache");
      require(seq.capacity % kKeyBlock == 0, "the cache is not whole blocks of keys");
      require(type == CacheType::kF16 || a.head_dim % kGroup == 0, "a q8_0 cache does not fit the head size");
      const mx::Dtype dtype = type == CacheType::kF16 ? mx::float16 : mx::int8;
      const int row_items = int(kv_block_bytes(type, a.head_dim) / kKeyBlock / dtype.size());
      inputs.push_back(checked(cache, {2, a.kv_heads, seq.capacity, row_items}, dtype));
      shapes.push_back(cache.shape()), dtypes.push_back(dtype);
      seqs.push_back(seq);
      remaining -= seq.count;
    }
    require(remaining == 0, "the query lengths do not add up");
    auto body = [count, seqs, a = params_, proj = std::move(proj)](Ops& ops, auto& in, float* out) mutable {
      for (size_t i = 0; i < seqs.size(); i++) seqs[i].cache = static_cast<uint8_t*>(in[i + 1]);
      ops.attention(floats(in[0]), count, *a, {seqs.data(), seqs.size()}, proj.get(), out);
    };
    auto primitive = operation(device_, std::move(body), ExtraOutputs::kInPlace);
    auto outputs = mx::array::make_arrays(std::move(shapes), dtypes, std::move(primitive), inputs);
    for (size_t i = 0; i < n_seq; i++) states[i].attr(storage_) = nb::cast(std::move(outputs[i + 1]));
    return std::move(outputs[0]);
  }

 private:
  BoundOutProj o_proj_;
  nb::str storage_ = nb::steal<nb::str>(PyUnicode_InternFromString("storage"));
};

struct BoundDeltaNet : Bound<DeltaNet> {
  explicit BoundDeltaNet(nb::handle net) : Bound(net, read_delta_net) {}

  // Returns the output, then the updated state matrices and convolution state.
  std::vector<mx::array> run(const mx::array& rows, const mx::array& matrices, const mx::array& conv_state) const {
    const DeltaNet& net = *params_;
    const int count = rows.shape(0);
    const mx::Shape state_shape{net.value_heads, net.head_dim, net.head_dim},
                    conv_shape{net.conv_kernel - 1, net.channels()};
    auto body = [count, net = params_](Ops& ops, auto& data, float* out) {
      ops.gated_delta_update(floats(data[0]), count, *net, {floats(data[1]), floats(data[2])},
                             {floats(data[3]), floats(data[4])}, out);
    };
    return mx::array::make_arrays({{count, net.out_dim()}, state_shape, conv_shape},
        std::vector(3, mx::float32), operation(device_, std::move(body)),
        {checked(rows, {count, net.rows()}), checked(matrices, state_shape), checked(conv_state, conv_shape)});
  }
};

}  // namespace md
