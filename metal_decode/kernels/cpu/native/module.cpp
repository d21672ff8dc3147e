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
  Device(const Isa& isa, int threads, Architecture architecture) : ops(isa, threads, std::move(architecture)) {}
  ~Device() { drain(); }
  Ops ops;
  BusyClock clock;
  std::mutex in_use;  // Each Python thread has a stream, and the scratch memory serves one at a time.
};

struct Buffers {
  std::array<void*, 6> inputs;
  float* out;
  const float* floats(int index) const { return static_cast<const float*>(inputs[index]); }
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
    // A second output is the cache, updated in place: the caller gives up the array that it passed.
    if (outputs.size() == 2) outputs[1].copy_shared_buffer(inputs[2]);
    Buffers buffers{{}, outputs[0].data<float>()};
    for (size_t i = 0; i < inputs.size(); i++) buffers.inputs[i] = const_cast<void*>(inputs[i].data<void>());
    queued++;
    auto task = [device = device_.get(), weights = weights_.get(), body = body_, buffers,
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

struct Loaded {
  std::shared_ptr<Weights> weights;
  const Projection* operator->() const { return &weights->projection; }
};

class Kernels {
 public:
  Kernels(const std::string& isa, int threads, int heads, int kv_heads, int head_size, float norm_epsilon,
          bool rope_halves, std::vector<float> rope_frequencies) {
    const auto isas = supported_isas();
    const auto found = std::ranges::find(isas, isa, [](auto* each) { return std::string(each->name); });
    require(found != isas.end(), "this CPU lacks that instruction set");
    require(threads > 0 && threads <= 1024, "the thread count is not from 1 to 1024");
    require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "the KV heads do not divide the heads");
    require(head_size > 0 && size_t(head_size) == 2 * rope_frequencies.size(), "RoPE does not fit the head size");
    device_ = std::make_shared<Device>(
        **found, threads, Architecture{heads, kv_heads, head_size, norm_epsilon, rope_halves, rope_frequencies});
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

  mx::array project(const mx::array& x, const mx::array& norm, const Loaded& w) const {
    const int count = x.shape(0);
    return apply(w, {count, w->rows}, normed(x, norm, w), [count](auto& ops, auto& p, auto& b) {
      ops.project(b.floats(0), count, b.floats(1), p, nullptr, b.out);
    });
  }

  mx::array project_add(const mx::array& x, const Loaded& w, const mx::array& residual) const {
    const int count = x.shape(0);
    std::vector inputs{checked(x, {count, w->width}), checked(residual, {count, w->rows})};
    return apply(w, {count, w->rows}, std::move(inputs), [count](auto& ops, auto& p, auto& b) {
      ops.project(b.floats(0), count, nullptr, p, b.floats(1), b.out);
    });
  }

  mx::array swiglu(const mx::array& x, const mx::array& norm, const Loaded& w) const {
    require(w->matrices.size() == 2 && 2 * w->matrices[0].rows == w->rows, "gate and up differ in shape");
    const int count = x.shape(0);
    return apply(w, {count, w->rows / 2}, normed(x, norm, w), [count](auto& ops, auto& p, auto& b) {
      ops.swiglu(b.floats(0), count, b.floats(1), p, b.out);
    });
  }

  std::pair<mx::array, mx::array> attention(
      const mx::array& x, const mx::array& norm, const Loaded& w, const Optional& bias, const Optional& q_norm,
      const Optional& k_norm, const mx::array& cache, int start) const {
    const Architecture& a = device_->ops.architecture;
    const int count = x.shape(0), capacity = cache.shape(2);
    require(w->rows == (a.heads + 2 * int64_t(a.kv_heads)) * a.head_size, "Q, K and V do not fit the heads");
    require(start >= 0 && count <= capacity - start, "the positions do not fit the cache");
    auto inputs = normed(x, norm, w);
    inputs.push_back(checked(cache, {2, a.kv_heads, capacity, a.head_size}, mx::float16));
    const auto slot = [&inputs](const Optional& vector, int size) {
      if (vector) inputs.push_back(checked(*vector, {size}));
      return vector ? int(inputs.size()) - 1 : 0;
    };
    const std::array slots{slot(bias, w->rows), slot(q_norm, a.head_size), slot(k_norm, a.head_size)};
    auto body = [=](Ops& ops, const Projection& p, const Buffers& b) {
      const auto vector = [&](int i) { return slots[i] ? b.floats(slots[i]) : nullptr; };
      const Window window{start, count, capacity, static_cast<uint16_t*>(b.inputs[2])};
      ops.attention(b.floats(0), b.floats(1), p, {vector(0), vector(1), vector(2)}, window, b.out);
    };
    const auto outputs = mx::array::make_arrays(
        {{count, a.heads * a.head_size}, cache.shape()}, {mx::float32, mx::float16},
        std::make_shared<Operation>(device_, w.weights, body), inputs);
    return {outputs[0], outputs[1]};
  }

  uint64_t read(const Bytes& bytes) const {
    const std::lock_guard lock(device_->in_use);
    return device_->ops.read(bytes.data(), bytes.size());
  }

  int64_t busy_ns() const { return device_->clock.read_ns(); }

 private:
  static std::vector<mx::array> normed(const mx::array& x, const mx::array& norm, const Loaded& w) {
    return {checked(x, {x.shape(0), w->width}), checked(norm, {w->width})};
  }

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
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<const std::string&, int, int, int, int, float, bool, std::vector<float>>())
      .def("load", &Kernels::load)
      .def("embed", &Kernels::embed)
      .def("project", &Kernels::project)
      .def("project_add", &Kernels::project_add)
      .def("swiglu", &Kernels::swiglu)
      .def("attention", &Kernels::attention, "x"_a, "norm"_a, "qkv"_a, "bias"_a.none(), "q_norm"_a.none(),
           "k_norm"_a.none(), "cache"_a, "start"_a)
      .def("read", &Kernels::read)
      .def("busy_ns", &Kernels::busy_ns);
}
