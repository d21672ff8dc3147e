// The operations as MLX primitives, and their Python face. Every size is checked here.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <list>
#include <mutex>
#include <numeric>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "mlx/scheduler.h"
#include "guard.h"
#include "ops.h"

namespace mx = mlx::core;
namespace nb = nanobind;
using namespace nb::literals;

namespace md {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Optional = std::optional<mx::array>;

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("cpu kernels: ") + what);
}

std::vector<const Isa*> supported_isas() {
#ifdef __x86_64__
  unsigned a, b, c, d;  // Older clangs have no name for F16C.
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return {&avx2, &portable};
#endif
  return {&portable};
}

// Queued operations hold plain pointers, so that MLX's thread never needs Python's lock.
// What they point to waits for them in its destructor.
std::atomic<int> queued = 0;

void drain() {
  while (queued != 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

struct Weights {
  Projection projection;
  std::vector<Bytes> owners;
  std::list<Guard> guards;
  ~Weights() { drain(); }
};

// Wall time spent inside operations, the running one included.
class BusyClock {
 public:
  void toggle() {
    const std::lock_guard lock(mutex_);
    total_ns_ += (running_ = !running_) ? -now_ns() : now_ns();
  }

  int64_t read_ns() {
    const std::lock_guard lock(mutex_);
    return total_ns_ + (running_ ? now_ns() : 0);
  }

 private:
  static int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  std::mutex mutex_;
  int64_t total_ns_ = 0;
  bool running_ = false;
};

struct Device {
  Device(const Isa& isa, int threads) : ops(isa, threads) {}
  ~Device() { drain(); }
  Ops ops;
  BusyClock clock;
  std::mutex in_use;  // Each Python thread has a stream, and the scratch memory serves one at a time.
};

struct Buffers {
  std::vector<void*> inputs;
  float* out;
  const float* floats(int index) const { return index < 0 ? nullptr : static_cast<const float*>(inputs[index]); }
};

class Operation : public mx::Primitive {
 public:
  using Body = std::function<void(Ops&, const Projection&, const Buffers&)>;

  Operation(std::shared_ptr<Device> device, std::shared_ptr<Weights> weights, Body body)
      : Primitive(mx::default_stream(mx::Device::cpu)), device_(device), weights_(weights), body_(std::move(body)) {}

  const char* name() const override { return "MetalDecodeCpu"; }
  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override { require(false, "no GPU form"); }

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    outputs[0].set_data(mx::allocator::malloc(outputs[0].nbytes()));
    // Further outputs are caches, updated in place: the caller gives up the arrays that it passed after x.
    for (size_t i = 1; i < outputs.size(); i++) outputs[i].copy_shared_buffer(inputs[i]);
    Buffers buffers{std::vector<void*>(inputs.size()), outputs[0].data<float>()};
    for (size_t i = 0; i < inputs.size(); i++) buffers.inputs[i] = const_cast<void*>(inputs[i].data<void>());
    queued++;
    auto task = [device = device_.get(), weights = weights_.get(), body = body_, buffers = std::move(buffers),
                 size = outputs[0].size(), keep = outputs[0].data_shared_ptr()] {
      const auto finish = [](Device* finished) {
        finished->clock.toggle();
        finished->in_use.unlock();
        queued--;
      };
      device->in_use.lock();
      device->clock.toggle();
      const std::unique_ptr<Device, decltype(finish)> running(device, finish);
      body(device->ops, weights->projection, buffers);
      if (std::ranges::any_of(weights->guards, &Guard::tripped)) std::fill_n(buffers.out, size, NAN);
    };
    mx::scheduler::enqueue(stream(), std::move(task));
  }

 private:
  std::shared_ptr<Device> device_;
  std::shared_ptr<Weights> weights_;
  Body body_;
};

// An input of exactly this shape and type, laid out in plain rows.
mx::array checked(const mx::array& x, const mx::Shape& shape, mx::Dtype dtype = mx::float32) {
  require(x.shape() == shape && x.dtype() == dtype && x.size() > 0, "an input has the wrong shape or type");
  const bool plain = x.status() == mx::array::Status::unscheduled
                         ? x.has_primitive() && typeid(x.primitive()) == typeid(Operation)
                         : x.flags().row_contiguous;
  return plain ? x : mx::contiguous(x, false, mx::Device::cpu);
}

// Adds an input that may be absent, and returns its index, or -1.
int add_input(std::vector<mx::array>& inputs, const Optional& x, const mx::Shape& shape) {
  if (x) inputs.push_back(checked(*x, shape));
  return x ? int(inputs.size()) - 1 : -1;
}

struct SharedGeometry {
  SharedGeometry(int heads, int kv_heads, int head_size, float scale, bool halves, std::vector<float> frequencies)
      : value(std::make_shared<Geometry>(Geometry{heads, kv_heads, head_size, scale, halves, frequencies})) {
    require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "the KV heads do not divide the heads");
    require(head_size > 0 && size_t(head_size) == 2 * frequencies.size(), "RoPE does not fit the head size");
  }
  std::shared_ptr<const Geometry> value;
};

struct Loaded {
  std::shared_ptr<Weights> weights;
  const Projection* operator->() const { return &weights->projection; }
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

  // The matrices are (type, rows, bytes), and are read where they lie.
  Loaded load(int width, const std::vector<std::tuple<std::string, int, Bytes>>& matrices) const {
    require(width > 0 && !matrices.empty(), "there are no weights");
    auto weights = std::make_shared<Weights>();
    Projection& p = weights->projection;
    p.width = width;
    for (const auto& [type, rows, bytes] : matrices) {
      const Format* format = device_->ops.isa.formats;
      while (format->name && type != format->name) format++;
      require(format->name && width % format->block_values == 0, "the type is unknown, or does not fit the width");
      require(rows > 0 && rows <= (1 << 30) - p.rows, "the row count is out of range");
      p.matrices.push_back({format, bytes.data(), rows});
      require(bytes.size() == rows * p.row_bytes(p.matrices.back()), "the bytes do not fit the shape");
      p.rows += rows;
      weights->owners.push_back(bytes);
      weights->guards.emplace_back(bytes.data(), bytes.size());
    }
    return {weights};
  }

  mx::array embed(const mx::array& tokens, const Loaded& table) const {
    const int count = tokens.shape(0);
    return apply(table, {count, table->width}, {checked(tokens, {count}, mx::uint32)},
                 [count](auto& ops, auto& p, auto& b) {
                   ops.embed(p, static_cast<const uint32_t*>(b.inputs[0]), count, b.out);
                 });
  }

  mx::array project(const mx::array& x, const Loaded& w, const Optional& norm, float epsilon,
                    const Optional& residual) const {
    const int count = x.shape(0);
    std::vector inputs{checked(x, {count, w->width})};
    const int16_t normed = add_input(inputs, norm, {w->width}), added = add_input(inputs, residual, {count, w->rows});
    return apply(w, {count, w->rows}, std::move(inputs), [=](auto& ops, auto& p, auto& b) {
      ops.project(b.floats(0), count, {b.floats(normed), epsilon}, p, b.floats(added), b.out);
    });
  }

  mx::array swiglu(const mx::array& x, const Loaded& w, const mx::array& norm, float epsilon) const {
    require(w->matrices.size() == 2 && 2 * w->matrices[0].rows == w->rows, "gate and up differ in shape");
    const int count = x.shape(0);
    std::vector inputs{checked(x, {count, w->width}), checked(norm, {w->width})};
    return apply(w, {count, w->rows / 2}, std::move(inputs), [=](auto& ops, auto& p, auto& b) {
      ops.swiglu(b.floats(0), count, {b.floats(1), epsilon}, p, b.out);
    });
  }

  std::vector<mx::array> attention(const mx::array& x, const Loaded& w, const SharedGeometry& shared,
                                   const std::vector<std::pair<mx::array, float>>& norms, const Optional& bias,
                                   const std::vector<mx::array>& caches, const std::vector<int>& starts,
                                   const std::vector<int>& spans) const {
    const Geometry& g = *shared.value;
    const int count = x.shape(0);
    require(w->rows == (g.heads + 2 * int64_t(g.kv_heads)) * g.head_size, "Q, K and V do not fit the heads");
    require(norms.size() == 1 || norms.size() == 3, "there is one norm, or three");
    require(caches.size() == spans.size() && starts.size() == spans.size(), "each span needs a cache and a start");
    require(std::accumulate(spans.begin(), spans.end(), int64_t(0)) == count, "the spans do not add up");
    std::vector inputs{checked(x, {count, w->width})};
    std::vector<mx::Shape> shapes{{count, g.heads * g.head_size}};
    std::vector<Window> windows;
    for (size_t i = 0; i < spans.size(); i++) {
      const int capacity = caches[i].shape(2);
      require(starts[i] >= 0 && spans[i] > 0 && spans[i] <= capacity - starts[i], "the positions do not fit the cache");
      inputs.push_back(checked(caches[i], {2, g.kv_heads, capacity, g.head_size}, mx::float16));
      shapes.push_back(caches[i].shape());
      windows.push_back({starts[i], spans[i], capacity, nullptr});
    }
    std::array<std::pair<int, float>, 3> slots{{{-1, 0}, {-1, 0}, {-1, 0}}};
    for (size_t i = 0; i < norms.size(); i++) {
      slots[i] = {add_input(inputs, norms[i].first, {i ? g.head_size : w->width}), norms[i].second};
    }
    const int biased = add_input(inputs, bias, {w->rows});
    auto body = [=, geometry = shared.value](Ops& ops, const Projection& p, const Buffers& b) mutable {
      const auto norm = [&](int i) { return Norm{b.floats(slots[i].first), slots[i].second}; };
      for (size_t i = 0; i < windows.size(); i++) windows[i].cache = static_cast<uint16_t*>(b.inputs[i + 1]);
      ops.attention(b.floats(0), count, norm(0), p, {*geometry, b.floats(biased), norm(1), norm(2)}, windows, b.out);
    };
    std::vector dtypes(shapes.size(), mx::float16);
    dtypes[0] = mx::float32;
    auto operation = std::make_shared<Operation>(device_, w.weights, std::move(body));
    return mx::array::make_arrays(std::move(shapes), dtypes, operation, inputs);
  }

  uint64_t read(const Bytes& bytes) const {
    const std::lock_guard lock(device_->in_use);
    return device_->ops.read(bytes.data(), bytes.size());
  }

  int64_t busy_ns() const { return device_->clock.read_ns(); }

 private:
  mx::array apply(const Loaded& w, mx::Shape shape, std::vector<mx::array> inputs, Operation::Body body) const {
    auto operation = std::make_shared<Operation>(device_, w.weights, std::move(body));
    return mx::array(std::move(shape), mx::float32, std::move(operation), std::move(inputs));
  }

  std::shared_ptr<Device> device_;
};

}  // namespace
}  // namespace md

NB_MODULE(_native, m) {
  using namespace md;
  pthread_atfork(nullptr, nullptr, [] { queued = 0; });  // A child has no thread to finish them.
  std::vector<std::string> isas, types;
  for (const Isa* isa : supported_isas()) isas.push_back(isa->name);
  for (const Format* format = portable.formats; format->name; format++) types.push_back(format->name);
  m.attr("INSTRUCTION_SETS") = isas;  // The best first.
  m.attr("TYPES") = types;

  nb::class_<Loaded>(m, "Loaded");
  nb::class_<SharedGeometry>(m, "Geometry").def(nb::init<int, int, int, float, bool, std::vector<float>>());
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def("load", &Kernels::load)
      .def("embed", &Kernels::embed)
      .def("project", &Kernels::project, "x"_a, "matrix"_a, "norm"_a.none(), "epsilon"_a, "residual"_a.none())
      .def("swiglu", &Kernels::swiglu)
      .def("attention", &Kernels::attention, "x"_a, "qkv"_a, "geometry"_a, "norms"_a, "bias"_a.none(), "caches"_a,
           "starts"_a, "spans"_a)
      .def("read", &Kernels::read)
      .def("busy_ns", &Kernels::busy_ns);
}
