// The operations' Python face. Every size is checked here.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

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

struct Weights {
  std::shared_ptr<const Projection> projection;
  const Projection* operator->() const { return projection.get(); }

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

// All of a layer's attention but its input and its caches. Empty vectors are absent.
struct Mixer {
  using OwnNorm = std::pair<Floats, float>;
  struct Parts {
    Weights qkv;
    Geometry geometry;
    Floats bias;
    OwnNorm norm, q_norm, k_norm;
  };

  Mixer(Weights qkv, int heads, int kv_heads, int size, float scale, bool halves, Floats frequencies, Floats bias,
        OwnNorm norm, OwnNorm q_norm, OwnNorm k_norm) {
    const auto fits = [](const Floats& vector, int size) { return vector.empty() || vector.size() == size_t(size); };
    require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "the KV heads do not divide the heads");
    require(size > 0 && size_t(size) == 2 * frequencies.size(), "RoPE does not fit the head size");
    require(qkv->rows == (heads + 2 * int64_t(kv_heads)) * size, "Q, K and V do not fit the heads");
    require(fits(bias, qkv->rows) && fits(norm.first, qkv->width) && fits(q_norm.first, size) && fits(k_norm.first, size),
            "a vector has the wrong size");
    const Geometry geometry{heads, kv_heads, size, scale, halves, frequencies};
    parts = std::make_shared<Parts>(Parts{qkv, geometry, bias, norm, q_norm, k_norm});
  }

  std::shared_ptr<const Parts> parts;
};

const float* or_null(const Floats& vector) { return vector.empty() ? nullptr : vector.data(); }
Norm view(const Mixer::OwnNorm& norm) { return {or_null(norm.first), norm.second}; }

class Kernels {
 public:
  Kernels(const std::string& isa, int threads) {
    const auto isas = supported_isas();
    const auto found = std::ranges::find(isas, isa, [](auto* each) { return std::string(each->name); });
    require(found != isas.end(), "this CPU lacks that instruction set");
    require(threads > 0 && threads <= 1024, "the thread count is not from 1 to 1024");
    device_ = std::make_shared<Device>(**found, threads);
  }

  // Zeroed matrices of these types and row counts, for `Weights::fill`.
  Weights allocate(int width, const std::vector<std::pair<std::string, int>>& matrices) {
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
    return {p};
  }

  mx::array embed(const mx::array& tokens, const Weights& w) const {
    const int count = tokens.shape(0);
    return apply({count, w->width}, {checked(tokens, {count}, mx::uint32)}, [=](Ops& ops, auto& in, float* out) {
      ops.embed(*w.projection, static_cast<const uint32_t*>(in[0]), count, out);
    });
  }

  mx::array project(const mx::array& x, const Weights& w, const mx::array& norm, float epsilon) const {
    const int count = x.shape(0);
    return apply({count, w->rows}, normed(x, w, norm), [=](Ops& ops, auto& in, float* out) {
      ops.project(floats(in[0]), count, {floats(in[1]), epsilon}, *w.projection, nullptr, out);
    });
  }

  mx::array project_add(const mx::array& x, const Weights& w, const mx::array& residual) const {
    const int count = x.shape(0);
    std::vector inputs{checked(x, {count, w->width}), checked(residual, {count, w->rows})};
    return apply({count, w->rows}, std::move(inputs), [=](Ops& ops, auto& in, float* out) {
      ops.project(floats(in[0]), count, {}, *w.projection, floats(in[1]), out);
    });
  }

  mx::array swiglu(const mx::array& x, const Weights& w, const mx::array& norm, float epsilon) const {
    require(w->matrices.size() == 2 && 2 * w->matrices[0].rows == w->rows, "gate and up differ in shape");
    const int count = x.shape(0);
    return apply({count, w->rows / 2}, normed(x, w, norm), [=](Ops& ops, auto& in, float* out) {
      ops.swiglu(floats(in[0]), count, {floats(in[1]), epsilon}, *w.projection, out);
    });
  }

  // Each state's `storage` is replaced by the cache that holds its span's tokens too.
  mx::array attention(const mx::array& x, const Mixer& mixer, nb::sequence states, nb::tuple starts,
                      nb::tuple spans) const {
    const Geometry& g = mixer.parts->geometry;
    const size_t size = spans.size();
    require(nb::len(states) == size && starts.size() == size, "each span needs a state and a start");
    const int count = x.shape(0);
    std::vector<mx::array> inputs;
    std::vector<mx::Shape> shapes;
    mx::SmallVector<Window, 1> windows;
    inputs.reserve(size + 1), shapes.reserve(size + 1);
    inputs.push_back(checked(x, {count, mixer.parts->qkv->width}));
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
    auto body = [count, windows, parts = mixer.parts](Ops& ops, auto& in, float* out) mutable {
      for (size_t i = 0; i < windows.size(); i++) windows[i].cache = static_cast<uint16_t*>(in[i + 1]);
      const Heads heads{parts->geometry, or_null(parts->bias), view(parts->q_norm), view(parts->k_norm)};
      ops.attention(floats(in[0]), count, view(parts->norm), *parts->qkv.projection, heads,
                    {windows.data(), windows.size()}, out);
    };
    std::vector dtypes(size + 1, mx::float16);
    dtypes[0] = mx::float32;
    auto outputs = mx::array::make_arrays(std::move(shapes), dtypes, operation(device_, std::move(body)), inputs);
    for (size_t i = 0; i < size; i++) states[i].attr(storage_) = nb::cast(std::move(outputs[i + 1]));
    return std::move(outputs[0]);
  }

  uint64_t read(const Bytes& bytes) const {
    const std::lock_guard lock(device_->in_use);
    return device_->ops.read(bytes.data(), bytes.size());
  }

  int64_t busy_ns() const { return device_->clock.read_ns(); }

 private:
  static std::vector<mx::array> normed(const mx::array& x, const Weights& w, const mx::array& norm) {
    return {checked(x, {x.shape(0), w->width}), checked(norm, {w->width})};
  }

  template <class Body> mx::array apply(mx::Shape shape, std::vector<mx::array> inputs, Body body) const {
    return mx::array(std::move(shape), mx::float32, operation(device_, std::move(body)), std::move(inputs));
  }

  std::shared_ptr<Device> device_;
  Arena arena_;
  const nb::str storage_ = nb::steal<nb::str>(PyUnicode_InternFromString("storage"));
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

  nb::class_<Weights>(m, "Weights").def("fill", &Weights::fill);
  using OwnNorm = Mixer::OwnNorm;
  nb::class_<Mixer>(m, "Mixer")
      .def(nb::init<Weights, int, int, int, float, bool, Floats, Floats, OwnNorm, OwnNorm, OwnNorm>());
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def("allocate", &Kernels::allocate)
      .def("embed", &Kernels::embed)
      .def("project", &Kernels::project)
      .def("project_add", &Kernels::project_add)
      .def("swiglu", &Kernels::swiglu)
      .def("attention", &Kernels::attention)
      .def("read", &Kernels::read)
      .def("busy_ns", &Kernels::busy_ns);
}
