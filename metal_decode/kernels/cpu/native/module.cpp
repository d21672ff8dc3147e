// The operations' Python face. Every size is checked here.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "primitive.h"

namespace nb = nanobind;

namespace md {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Floats = std::vector<float>;

std::vector<const Isa*> supported_isas() {
#ifdef __x86_64__
  unsigned a, b, c, d;  // Older clangs have no name for F16C.
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return {&avx2, &portable};
#endif
  return {&portable};
}

const float* floats(void* input) { return static_cast<const float*>(input); }

// A `Matrix`, to Python: the file's bytes, sixteen rows at a time, with a lane for each row.
struct Strips {
  std::shared_ptr<Device> device;
  std::shared_ptr<const Projection> projection;
  const Projection* operator->() const { return projection.get(); }

  template <class Body> mx::array apply(mx::Shape shape, std::vector<mx::array> inputs, Body body) const {
    return mx::array(std::move(shape), mx::float32, operation(device, std::move(body)), std::move(inputs));
  }

  mx::array rows(const mx::array& ids) const {
    const int count = ids.shape(0);
    auto body = [count, p = projection](Ops& ops, auto& in, float* out) {
      ops.embed(*p, static_cast<const uint32_t*>(in[0]), count, out);
    };
    return apply({count, projection->width}, {checked(ids, {count}, mx::uint32)}, std::move(body));
  }

  mx::array project(const mx::array& x, const mx::array& norm, float epsilon) const {
    const int count = x.shape(0), width = projection->width;
    auto body = [count, epsilon, p = projection](Ops& ops, auto& in, float* out) {
      ops.project(floats(in[0]), count, {floats(in[1]), epsilon}, *p, nullptr, out);
    };
    return apply({count, projection->rows}, {checked(x, {count, width}), checked(norm, {width})}, std::move(body));
  }

  mx::array project_add(const mx::array& x, const mx::array& residual) const;
  mx::array multiply(const mx::array& x) const { return project_add(x, mx::zeros({x.shape(0), projection->rows})); }

  // Packs some of the file's rows of one matrix, from row `top` on. Threads may fill different rows at once.
  void fill(size_t index, int top, const Bytes& bytes) const {
    require(index < projection->matrices.size(), "there is no such matrix");
    const Matrix& m = projection->matrices[index];
    const size_t rows = bytes.size() / m.row_bytes;
    require(top >= 0 && top % kStripRows == 0, "the rows do not start a strip");
    require(bytes.size() % m.row_bytes == 0 && top + rows <= size_t(m.rows), "the bytes do not fit the shape");
    const nb::gil_scoped_release unlocked;
    for (size_t r = 0; r < rows; r += kStripRows) {
      const int count = std::min<size_t>(kStripRows, rows - r);
      m.format->pack(bytes.data() + r * m.row_bytes, count, projection->width, m.strip((top + r) / kStripRows));
    }
  }
};

using OwnNorm = std::pair<Floats, float>;  // An empty vector is absent.

bool fits(const Floats& vector, int size) { return vector.empty() || vector.size() == size_t(size); }
const float* or_null(const Floats& vector) { return vector.empty() ? nullptr : vector.data(); }
Norm view(const OwnNorm& norm) { return {or_null(norm.first), norm.second}; }

// All of a layer's SwiGLU but its input.
struct Glu {
  struct Parts {
    Strips gate_up;
    OwnNorm norm;
  };
  struct Body {
    int count;
    std::shared_ptr<const Parts> parts;
    void operator()(Ops& ops, auto& in, float* out) const {
      ops.swiglu(floats(in[0]), count, view(parts->norm), *parts->gate_up.projection, out);
    }
  };

  Glu(Strips gate_up, OwnNorm norm) : parts(std::make_shared<Parts>(Parts{gate_up, norm})) {
    const auto& matrices = gate_up->matrices;
    require(matrices.size() == 2 && matrices[0].rows == matrices[1].rows, "gate and up differ in shape");
    require(fits(norm.first, gate_up->width), "a vector has the wrong size");
  }

  mx::array run(const mx::array& x) const {
    const Strips& w = parts->gate_up;
    return w.apply({x.shape(0), w->rows / 2}, {checked(x, {x.shape(0), w->width})}, Body{x.shape(0), parts});
  }

  std::shared_ptr<const Parts> parts;
};

// It takes in a SwiGLU that has not run yet: scheduling an operation costs the host more than anything else does.
mx::array Strips::project_add(const mx::array& x, const mx::array& residual) const {
  const int count = x.shape(0), width = projection->width, height = projection->rows;
  std::vector inputs{checked(x, {count, width}), checked(residual, {count, height})};
  if (const Glu::Body* glu = pending<Glu::Body>(x)) {
    inputs[0] = x.inputs()[0];
    return apply({count, height}, std::move(inputs), [glu = *glu, p = projection](Ops& ops, auto& in, float* out) {
      float* hidden = ops.between.get<float>(size_t(glu.count) * p->width);
      glu(ops, in, hidden);
      ops.project(hidden, glu.count, {}, *p, floats(in[1]), out);
    });
  }
  return apply({count, height}, std::move(inputs), [count, p = projection](Ops& ops, auto& in, float* out) {
    ops.project(floats(in[0]), count, {}, *p, floats(in[1]), out);
  });
}

// All of a layer's attention but its input and its caches.
class Mixer {
 public:
  Mixer(Strips qkv, int heads, int kv_heads, int size, float scale, bool halves, Floats frequencies, Floats bias,
        OwnNorm norm, OwnNorm q_norm, OwnNorm k_norm) {
    require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "the KV heads do not divide the heads");
    require(size > 0 && size_t(size) == 2 * frequencies.size(), "RoPE does not fit the head size");
    require(qkv->rows == (heads + 2 * int64_t(kv_heads)) * size, "Q, K and V do not fit the heads");
    require(fits(bias, qkv->rows) && fits(norm.first, qkv->width) && fits(q_norm.first, size) && fits(k_norm.first, size),
            "a vector has the wrong size");
    const Geometry geometry{heads, kv_heads, size, scale, halves, frequencies};
    parts_ = std::make_shared<Parts>(Parts{qkv, geometry, bias, norm, q_norm, k_norm});
  }

  // Each state's `storage` is replaced by the cache that holds its span's tokens too.
  mx::array run(const mx::array& x, nb::sequence states, nb::tuple starts, nb::tuple spans) const {
    const Geometry& g = parts_->geometry;
    const size_t size = spans.size();
    require(nb::len(states) == size && starts.size() == size, "each span needs a state and a start");
    const int count = x.shape(0);
    std::vector<mx::array> inputs;
    std::vector<mx::Shape> shapes;
    mx::SmallVector<Window, 1> windows;
    inputs.reserve(size + 1), shapes.reserve(size + 1);
    inputs.push_back(checked(x, {count, parts_->qkv->width}));
    shapes.push_back({count, g.heads * g.head_size});
    int64_t left = count;
    for (size_t i = 0; i < size; i++) {
      const mx::array cache = nb::cast<mx::array>(states[i].attr(storage_));
      const Window w{nb::cast<int>(starts[i]), nb::cast<int>(spans[i]), cache.shape(2), nullptr};
      require(w.start >= 0 && w.count > 0 && w.count <= w.capacity - w.start, "the positions do not fit the cache");
      require(w.capacity % kKeyBlock == 0, "the cache is not whole blocks of keys");
      inputs.push_back(checked(cache, {2, g.kv_heads, w.capacity, g.head_size}, mx::float16));
      shapes.push_back(cache.shape());
      windows.push_back(w);
      left -= w.count;
    }
    require(left == 0, "the spans do not add up");
    auto body = [count, windows, parts = parts_](Ops& ops, auto& in, float* out) mutable {
      for (size_t i = 0; i < windows.size(); i++) windows[i].cache = static_cast<uint16_t*>(in[i + 1]);
      const Heads heads{parts->geometry, or_null(parts->bias), view(parts->q_norm), view(parts->k_norm)};
      ops.attention(floats(in[0]), count, view(parts->norm), *parts->qkv.projection, heads,
                    {windows.data(), windows.size()}, out);
    };
    std::vector dtypes(size + 1, mx::float16);
    dtypes[0] = mx::float32;
    auto primitive = operation(parts_->qkv.device, std::move(body));
    auto outputs = mx::array::make_arrays(std::move(shapes), dtypes, std::move(primitive), inputs);
    for (size_t i = 0; i < size; i++) states[i].attr(storage_) = nb::cast(std::move(outputs[i + 1]));
    return std::move(outputs[0]);
  }

 private:
  struct Parts {
    Strips qkv;
    Geometry geometry;
    Floats bias;
    OwnNorm norm, q_norm, k_norm;
  };
  std::shared_ptr<const Parts> parts_;
  nb::str storage_ = nb::steal<nb::str>(PyUnicode_InternFromString("storage"));
};

class Kernels {
 public:
  Kernels(const std::string& isa, int threads) {
    const auto isas = supported_isas();
    const auto found = std::ranges::find(isas, isa, [](auto* each) { return std::string(each->name); });
    require(found != isas.end(), "this CPU lacks that instruction set");
    require(threads > 0 && threads <= 1024, "the thread count is not from 1 to 1024");
    device_ = std::make_shared<Device>(**found, threads);
  }

  // Zeroed matrices of these types and row counts, for `Strips::fill`.
  Strips allocate(int width, const std::vector<std::pair<std::string, int>>& matrices) {
    require(width > 0 && !matrices.empty(), "there are no weights");
    auto p = std::make_shared<Projection>();
    p->width = width;
    for (const auto& [type, rows] : matrices) {
      const Format* format = device_->ops.isa.formats;
      while (format->name && type != format->name) format++;
      require(format->name && width % format->block_values == 0, "the type is unknown, or does not fit the width");
      require(rows > 0 && rows <= (1 << 30) - p->rows, "the row count is out of range");
      Matrix m{format, nullptr, rows, size_t(width) / format->block_values * format->block_bytes};
      m.data = arena_.take(m.strips() * (kStripRows * m.row_bytes));
      p->matrices.push_back(m);
      p->rows += rows;
    }
    return {device_, p};
  }

  uint64_t read(const Bytes& bytes) const {
    const std::lock_guard lock(device_->in_use);
    return device_->ops.read(bytes.data(), bytes.size());
  }

  // Starts or stops the list of events, and returns the one so far.
  std::vector<Event> record(bool on) const {
    const std::lock_guard lock(device_->in_use);
    const auto next = on ? std::optional(std::vector<Event>()) : std::nullopt;
    return std::exchange(device_->ops.events, next).value_or(std::vector<Event>());
  }

  int64_t busy_ns() const { return device_->clock.read_ns(); }

 private:
  std::shared_ptr<Device> device_;
  Arena arena_;
};

}  // namespace
}  // namespace md

NB_MODULE(_native, m) {
  using namespace md;
  std::vector<std::string> isas, types;
  for (const Isa* isa : supported_isas()) isas.push_back(isa->name);
  for (const Format* format = portable.formats; format->name; format++) types.push_back(format->name);
  m.attr("INSTRUCTION_SETS") = isas;  // The best first.
  m.attr("TYPES") = types;
  m.attr("STRIP_ROWS") = kStripRows;
  m.attr("KEY_BLOCK") = kKeyBlock;

  nb::class_<Strips>(m, "Strips")
      .def("fill", &Strips::fill)
      .def("__call__", &Strips::multiply)
      .def("rows", &Strips::rows)
      .def("project", &Strips::project)
      .def("project_add", &Strips::project_add);
  nb::class_<Glu>(m, "Glu").def(nb::init<Strips, OwnNorm>()).def("run", &Glu::run);
  nb::class_<Mixer>(m, "Mixer")
      .def(nb::init<Strips, int, int, int, float, bool, Floats, Floats, OwnNorm, OwnNorm, OwnNorm>())
      .def("run", &Mixer::run);
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def("allocate", &Kernels::allocate)
      .def("read", &Kernels::read)
      .def("record", &Kernels::record)
      .def("busy_ns", &Kernels::busy_ns);
}
