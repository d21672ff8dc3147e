// A layer's parts as operations on MLX's arrays. Handing over their pieces at each step would cost more than the call.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <climits>

#include "parts.h"

namespace md {

using GivenRoute = std::optional<std::pair<mx::array, mx::array>>;  // Experts and weights.

// Adds the route to an operation's inputs, and returns how many experts a token uses, or 0 without a route.
inline int add_route(const GivenRoute& route, int count, std::vector<mx::array>& inputs) {
  if (!route) return 0;
  const int used = route->first.shape(-1);
  inputs.push_back(checked(route->first, {count, used}, mx::uint32));
  inputs.push_back(checked(route->second, {count, used}));
  return used;
}

inline Route route_at(auto& data, size_t at, int used) {
  return used ? Route{used, static_cast<const uint32_t*>(data[at]), floats(data[at + 1])} : Route{};
}

inline mx::Shape hidden_shape(int count, int used, int width) {
  return used ? mx::Shape{count, used, width} : mx::Shape{count, width};
}

struct BoundRouter : Bound<Router> {
  explicit BoundRouter(nb::handle router) : Bound(router, read_router) {}

  std::vector<mx::array> run(const mx::array& x) const {
    const int count = x.shape(0);
    auto body = [count, router = part_](Ops& ops, auto& data, float* weights) {
      ops.route(floats(data[0]), count, *router, static_cast<uint32_t*>(data[1]), weights);
    };
    const mx::Shape shape{count, part_->used};
    const auto both =
        mx::array::make_arrays({shape, shape}, {mx::float32, mx::uint32}, operation(device_, std::move(body)),
                               {checked(x, {count, part_->matrix->width})});
    return {both[1], both[0]};
  }
};

struct BoundGlu : Bound<Glu> {
  explicit BoundGlu(nb::handle ffn) : Bound(ffn, read_glu) {}

  mx::array run(const mx::array& x, const GivenRoute& route) const {
    const int count = x.shape(0);
    std::vector inputs{checked(x, {count, part_->gate_up->width})};
    const int used = add_route(route, count, inputs);
    auto body = [count, used, glu = part_](Ops& ops, auto& in, float* out) {
      ops.glu(floats(in[0]), count, *glu, route_at(in, 1, used), out);
    };
    return computed(device_, hidden_shape(count, used, part_->gate_up->rows / 2), std::move(inputs), std::move(body));
  }
};

struct BoundEnd : Bound<End> {
  explicit BoundEnd(nb::handle end) : Bound(end, read_end) {}

  mx::array run(const mx::array& x, const mx::array& residual, const GivenRoute& route) const {
    const int count = x.shape(0), height = part_->matrix->rows;
    std::vector inputs{x, checked(residual, {count, height})};
    const int used = add_route(route, count, inputs);
    inputs[0] = checked(x, hidden_shape(count, used, part_->matrix->width));
    auto body = [count, used, end = part_](Ops& ops, auto& in, float* out) {
      ops.join(floats(in[0]), count, *end, route_at(in, 2, used), floats(in[1]), out);
    };
    return computed(device_, {count, height}, std::move(inputs), std::move(body));
  }
};

struct Ffn {
  std::optional<Router> router;
  Glu glu;
  End down;
};

// The three above as one operation: scheduling one costs the host more than anything else does.
struct BoundFfn : Bound<Ffn> {
  explicit BoundFfn(nb::handle ffn) : Bound(ffn, read) {}

  static Ffn read(Owner& owner, nb::handle part) {
    Ffn ffn{std::nullopt, read_glu(owner, part), read_end(owner, part.attr("down"))};
    if (!part.attr("router").is_none()) ffn.router = read_router(owner, part.attr("router"));
    const Projection &gate_up = *ffn.glu.gate_up, &down = *ffn.down.matrix;
    require(gate_up.rows == 2 * down.width && (!ffn.router || ffn.router->matrix->width == gate_up.width),
            "an FFN's matrices do not fit each other");
    return ffn;
  }

  mx::array run(const mx::array& x, const mx::array& residual) const {
    const int count = x.shape(0), height = part_->down.matrix->rows;
    auto body = [count, ffn = part_](Ops& ops, auto& in, float* out) {
      ops.feed(floats(in[0]), count, ffn->router ? &*ffn->router : nullptr, ffn->glu, ffn->down, floats(in[1]), out);
    };
    std::vector inputs{checked(x, {count, part_->glu.gate_up->width}), checked(residual, {count, height})};
    return computed(device_, {count, height}, std::move(inputs), std::move(body));
  }
};

struct BoundAttention : Bound<Attention> {
  explicit BoundAttention(nb::handle mixer) : Bound(mixer, read_attention) {}

  // Each state's `storage` is replaced by the cache that holds its span's tokens too. With an end, it joins `x` too.
  mx::array run(const mx::array& x, nb::sequence states, nb::tuple starts, nb::tuple spans,
                const BoundEnd* bound) const {
    const Attention& a = *part_;
    std::shared_ptr<const End> end = bound ? bound->part() : nullptr;
    require(!end || (end->matrix->width == a.heads * a.head_size && end->matrix->rows == a.qkv->width),
            "attention's output matrix does not fit");
    const size_t size = spans.size();
    require(nb::len(states) == size && starts.size() == size, "each span needs a state and a start");
    const int count = x.shape(0);
    std::vector<mx::array> inputs;
    std::vector<mx::Shape> shapes;
    mx::SmallVector<Run, 1> runs;
    inputs.reserve(size + 1), shapes.reserve(size + 1);
    inputs.push_back(checked(x, {count, a.qkv->width}));
    shapes.push_back({count, end ? a.qkv->width : a.heads * a.head_size});
    int64_t left = count;
    for (size_t i = 0; i < size; i++) {
      const mx::array cache = nb::cast<mx::array>(states[i].attr(storage_));
      const Run r{nb::cast<int>(starts[i]), nb::cast<int>(spans[i]), cache.shape(2), nullptr};
      const bool wraps = a.window && r.capacity % kSpanPositions == 0 && r.count - 1 <= r.capacity - a.window;
      require(r.start >= 0 && r.count > 0 && r.count <= (wraps ? INT_MAX - kSpanPositions : r.capacity) - r.start,
              "the positions do not fit the cache");
      require(r.capacity % kKeyBlock == 0, "the cache is not whole blocks of keys");
      inputs.push_back(checked(cache, {2, a.kv_heads, r.capacity, a.head_size}, mx::float16));
      shapes.push_back(cache.shape());
      runs.push_back(r);
      left -= r.count;
    }
    require(left == 0, "the spans do not add up");
    auto body = [count, runs, a = part_, end = std::move(end)](Ops& ops, auto& in, float* out) mutable {
      for (size_t i = 0; i < runs.size(); i++) runs[i].cache = static_cast<uint16_t*>(in[i + 1]);
      ops.attention(floats(in[0]), count, *a, {runs.data(), runs.size()}, end.get(), out);
    };
    std::vector dtypes(size + 1, mx::float16);
    dtypes[0] = mx::float32;
    auto primitive = operation(device_, std::move(body), Further::kInPlace);
    auto outputs = mx::array::make_arrays(std::move(shapes), dtypes, std::move(primitive), inputs);
    for (size_t i = 0; i < size; i++) states[i].attr(storage_) = nb::cast(std::move(outputs[i + 1]));
    return std::move(outputs[0]);
  }

 private:
  nb::str storage_ = nb::steal<nb::str>(PyUnicode_InternFromString("storage"));
};

struct BoundDeltaNet : Bound<DeltaNet> {
  explicit BoundDeltaNet(nb::handle mixer) : Bound(mixer, read_delta_net) {}

  // The results, then the next matrices and tail.
  std::vector<mx::array> run(const mx::array& rows, const mx::array& matrices, const mx::array& tail) const {
    const DeltaNet& net = *part_;
    const int count = rows.shape(0);
    const mx::Shape all{net.value_heads, net.head_size, net.head_size}, kept{net.taps - 1, net.channels()};
    auto body = [count, net = part_](Ops& ops, auto& data, float* out) {
      ops.recur(floats(data[0]), count, *net, {floats(data[1]), floats(data[2])}, {floats(data[3]), floats(data[4])},
                out);
    };
    return mx::array::make_arrays({{count, net.width()}, all, kept}, std::vector(3, mx::float32),
                                  operation(device_, std::move(body)),
                                  {checked(rows, {count, net.rows()}), checked(matrices, all), checked(tail, kept)});
  }
};

}  // namespace md
