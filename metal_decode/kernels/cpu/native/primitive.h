// Wraps our operations as MLX primitives, which are queued on MLX's CPU stream and timed.
#pragma once

#include <mutex>

#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "mlx/scheduler.h"
#include "ops.h"

namespace md {

namespace mx = mlx::core;

inline void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("cpu kernels: ") + what);
}

// Wall time spent inside operations, including the one that is running.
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
  std::mutex mutex_;
  int64_t total_ns_ = 0;
  bool running_ = false;
};

struct Device {
  Device(const Isa& isa, int threads) : ops(isa, threads) {}
  Ops ops;
  BusyClock clock;
  std::mutex in_use;  // Each Python thread has its own stream, but all streams share the scratch buffers.
};

inline constexpr char kOperationName[] = "MetalDecodeCpu";

// An operation's outputs after the first are either new arrays, or the inputs of the same index, updated in place.
enum class ExtraOutputs { kNew, kInPlace };

// A primitive that calls `body(ops, data, out)`, only once. `data` points to the inputs, then to any new extra outputs.
template <class Body> class Operation : public mx::Primitive {
 public:
  Operation(std::shared_ptr<Device> device, Body body, ExtraOutputs extras)
      : Primitive(mx::default_stream(mx::Device::cpu)), device_(std::move(device)), body_(std::move(body)),
        extras_(extras) {}

  const char* name() const override { return kOperationName; }
  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override { require(false, "no GPU form"); }

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    require(device_ != nullptr, "an operation cannot be replayed");
    outputs[0].set_data(mx::allocator::malloc(outputs[0].nbytes()));
    mx::SmallVector<void*, 2> data;
    for (const mx::array& input : inputs) data.push_back(const_cast<void*>(input.data<void>()));
    std::vector<std::shared_ptr<mx::array::Data>> extra_buffers;
    for (size_t i = 1; i < outputs.size(); i++) {
      if (extras_ == ExtraOutputs::kInPlace) {
        outputs[i].copy_shared_buffer(inputs[i]);
        continue;
      }
      outputs[i].set_data(mx::allocator::malloc(outputs[i].nbytes()));
      data.push_back(outputs[i].data<void>()), extra_buffers.push_back(outputs[i].data_shared_ptr());
    }
    // The task owns everything it uses, and no Python object, so MLX's thread never needs the GIL.
    // It must not own this primitive: freeing that on another thread would slow building the next step's graph.
    auto task = [device = std::move(device_), body = std::move(body_), data = std::move(data),
                 out = outputs[0].data<float>(), keep = outputs[0].data_shared_ptr(),
                 extra_buffers = std::move(extra_buffers)]() mutable {
      const std::lock_guard lock(device->in_use);
      device->clock.toggle();
      const auto stop = [](BusyClock* clock) { clock->toggle(); };
      const std::unique_ptr<BusyClock, decltype(stop)> running(&device->clock, stop);
      body(device->ops, data, out);
    };
    mx::scheduler::enqueue(stream(), std::move(task));
  }

 private:
  std::shared_ptr<Device> device_;
  Body body_;
  ExtraOutputs extras_;
};

template <class Body>
std::shared_ptr<mx::Primitive> operation(std::shared_ptr<Device> device, Body body,
                                         ExtraOutputs extras = ExtraOutputs::kNew) {
  return std::make_shared<Operation<Body>>(std::move(device), std::move(body), extras);
}

// The unevaluated result of an operation that has one output.
template <class Body>
mx::array lazy_op(const std::shared_ptr<Device>& device, mx::Shape shape, std::vector<mx::array> inputs, Body body) {
  return mx::array(std::move(shape), mx::float32, operation(device, std::move(body)), std::move(inputs));
}

inline float* floats(void* data) { return static_cast<float*>(data); }

// Requires this shape and type of an input, and returns it row-contiguous.
inline mx::array checked(const mx::array& x, const mx::Shape& shape, mx::Dtype dtype = mx::float32) {
  require(x.shape() == shape && x.dtype() == dtype && x.size() > 0, "an input has the wrong shape or type");
  const bool contiguous = x.status() == mx::array::Status::unscheduled
                         ? x.has_primitive() && x.primitive().name() == kOperationName
                         : x.flags().row_contiguous;
  return contiguous ? x : mx::contiguous(x, false, mx::Device::cpu);
}

}  // namespace md
