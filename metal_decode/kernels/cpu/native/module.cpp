// The Python extension module of the cpu kernels. binding.py has its types.
#include <nanobind/stl/tuple.h>

#include <utility>

#include "bindings.h"
#include "cpu_features.h"

namespace md {
namespace {

#if defined(__x86_64__)
constexpr const Isa* kIsas[] = {&avx512_vnni, &avx512, &avx2, &portable};
#elif defined(__aarch64__)
constexpr const Isa* kIsas[] = {&neon, &portable};
#else
constexpr const Isa* kIsas[] = {&portable};
#endif

class Kernels {
 public:
  Kernels(const std::string& isa, int threads) {
    require(std::ranges::count(supported_instruction_sets(), isa), "this CPU lacks that instruction set");
    const auto match = std::ranges::find(kIsas, isa, [](auto* entry) { return std::string(entry->name); });
    require(threads > 0 && threads <= 1024, "the thread count is not from 1 to 1024");
    device_ = std::make_shared<Device>(**match, threads);
  }

  // Zeroed matrices of these types, row counts and codebooks, for `PackedMatrix::fill`.
  PackedMatrix allocate(int experts, int n_cols, const std::vector<std::tuple<std::string, int, Bytes>>& matrices,
                        bool splits_inputs) {
    require(experts > 0 && n_cols > 0 && !matrices.empty(), "there are no weights");
    auto p = std::make_shared<Projection>();
    p->n_cols = n_cols, p->experts = experts, p->terms = splits_inputs ? 2 : 1;
    for (const auto& [type, rows, codebook] : matrices) {
      const Format* format = device_->ops.isa.formats;
      while (format->name && type != format->name) format++;
      require(format->name && n_cols % format->block_values == 0, "the type is unknown, or does not fit the columns");
      require(rows > 0 && rows <= (1 << 30) - p->rows, "the row count is out of range");
      Matrix m{format, nullptr, rows, size_t(n_cols) / format->block_values * format->block_bytes};
      require(codebook.size() == format->codebook_entries * sizeof(uint32_t), "the codebook does not fit the type");
      m.codebook.resize(format->codebook_entries);
      std::copy_n(codebook.data(), codebook.size(), reinterpret_cast<uint8_t*>(m.codebook.data()));
      m.data = arena_.allocate(experts * m.expert_bytes());
      p->matrices.push_back(m);
      p->rows += rows;
    }
    return {device_, p};
  }

  mx::array rms_norm(const mx::array& x, const mx::array& weight, float epsilon) const {
    const int count = x.shape(0), n_cols = x.shape(-1);
    auto body = [=](Ops& ops, auto& in, float* out) {
      ops.rms_norm(floats(in[0]), count, n_cols, {floats(in[1]), epsilon}, out);
    };
    return lazy_op(device_, x.shape(), {checked(x, {count, n_cols}), checked(weight, {n_cols})}, body);
  }

  mx::array activate(const mx::array& gate, const mx::array& up, const std::string& name) const {
    auto body = [size = gate.size(), kind = activation_of(name)](Ops& ops, auto& in, float* out) {
      ops.activate(kind, floats(in[0]), floats(in[1]), size, out);
    };
    return lazy_op(device_, gate.shape(), {checked(gate, gate.shape()), checked(up, gate.shape())}, body);
  }

  mx::array softcap(const mx::array& x, float limit) const {
    auto body = [size = x.size(), limit](Ops& ops, auto& in, float* out) {
      ops.softcap(floats(in[0]), limit, size, out);
    };
    return lazy_op(device_, x.shape(), {checked(x, x.shape())}, body);
  }

  uint64_t read(const Bytes& bytes) const {
    const std::lock_guard lock(device_->in_use);
    return device_->ops.read(bytes.data(), bytes.size());
  }

  // Starts or stops recording events, and returns those recorded so far.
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
  std::vector<std::string> types;
  for (const Format* format = portable.formats; format->name; format++) types.push_back(format->name);
  m.attr("INSTRUCTION_SETS") = supported_instruction_sets();  // Fastest first.
  m.attr("TYPES") = types;
  m.attr("STRIP_ROWS") = kStripRows;
  m.attr("KEY_BLOCK") = kKeyBlock;
  m.attr("KV_TILE_POSITIONS") = kKvTilePositions;

  nb::class_<PackedMatrix>(m, "PackedMatrix")
      .def("fill", &PackedMatrix::fill)
      .def("__call__", &PackedMatrix::linear)
      .def("address", [](const PackedMatrix& matrix) { return uintptr_t(matrix.projection.get()); })
      .def("embed", &PackedMatrix::embed)
      .def("norm_linear", &PackedMatrix::norm_linear);
  nb::class_<BoundRouter>(m, "Router").def(nb::init<nb::handle>()).def("run", &BoundRouter::run);
  nb::class_<BoundGlu>(m, "Glu").def(nb::init<nb::handle>()).def("run", &BoundGlu::run, nb::arg(), nb::arg().none());
  nb::class_<BoundOutProj>(m, "OutProj")
      .def(nb::init<nb::handle>())
      .def("run", &BoundOutProj::run, nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<BoundMlp>(m, "Mlp").def(nb::init<nb::handle>()).def("run", &BoundMlp::run);
  nb::class_<BoundAttention>(m, "Attention").def(nb::init<nb::handle>()).def("run", &BoundAttention::run);
  nb::class_<BoundDeltaNet>(m, "DeltaNet").def(nb::init<nb::handle>()).def("run", &BoundDeltaNet::run);
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def("allocate", &Kernels::allocate)
      .def("rms_norm", &Kernels::rms_norm)
      .def("activate", &Kernels::activate)
      .def("softcap", &Kernels::softcap)
      .def("read", &Kernels::read)
      .def("record", &Kernels::record)
      .def("busy_ns", &Kernels::busy_ns);
}
