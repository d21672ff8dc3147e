// A work-stealing thread pool for loops that last microseconds.
//
// Each thread starts on its own range of items, so that it streams through memory, and then steals from the others.
// The caller waits only for threads that have joined the loop, so a descheduled thread does not stall the rest.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

namespace md {

class Pool {
 public:
  explicit Pool(int threads) : ranges_(threads) {
    try {
      for (int thread = 1; thread < threads; thread++) workers_.emplace_back([this, thread] { worker_loop(thread); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Pool() {
    if (getpid() == process_) stop();
    else new std::vector(std::move(workers_));  // A forked child has no threads to join, and may not destroy them.
  }

  int threads() const { return int(ranges_.size()); }

  // Calls body(item, thread) once for each item in [0, count).
  template <class Body> void for_each(int count, const Body& body) {
    if (count == 1) return body(0, 0);
    body_ = &body;
    call_ = [](const void* erased, int item, int thread) { (*static_cast<const Body*>(erased))(item, thread); };
    for (int thread = 0; thread < threads(); thread++) {
      ranges_[thread].next.store(int64_t(count) * thread / threads(), std::memory_order_relaxed);
      ranges_[thread].end = int64_t(count) * (thread + 1) / threads();
    }
    open_ = true;
    wake_workers();
    work(0);
    open_ = false;
    for (int spins = 0; working_ != 0; spins++) relax(spins);
  }

 private:
  // Long enough to bridge the gap between two operations, and short enough to free the core between steps.
  static constexpr std::chrono::microseconds kSpinTime{100};

  struct alignas(64) Range {
    std::atomic<int> next;
    int end;
  };

  static void relax(int spins) {
    if (spins % 128 == 127) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  void wake_workers() {
    generation_++;
    generation_.notify_all();
  }

  void stop() {
    stopping_ = true;
    wake_workers();
    for (auto& worker : workers_) worker.join();
  }

  // noexcept, because unwinding would leave the other threads pointing into a dead stack frame.
  void work(int thread) noexcept {
    for (int i = 0; i < threads(); i++) {
      Range& range = ranges_[(thread + i) % threads()];
      for (int item; (item = range.next.fetch_add(1, std::memory_order_relaxed)) < range.end;)
        call_(body_, item, thread);
    }
  }

  void worker_loop(int thread) {
    for (unsigned seen = 0; !stopping_;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (int spins = 0; generation_ == seen; spins++) {
        relax(spins);
        if (spins % 64 == 63 && std::chrono::steady_clock::now() > deadline) generation_.wait(seen);
      }
      seen = generation_;
      working_++;  // Must precede the check of `open_`: the caller clears `open_`, and then waits for `working_`.
      if (open_) work(thread);
      working_--;
    }
  }

  const pid_t process_ = getpid();
  std::vector<Range> ranges_;
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  std::atomic<unsigned> generation_ = 0;
  std::atomic<bool> open_ = false, stopping_ = false;
  alignas(64) std::atomic<int> working_ = 0;
  std::vector<std::thread> workers_;
};

}  // namespace md
