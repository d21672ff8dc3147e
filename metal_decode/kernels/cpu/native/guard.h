// Reading a mapped file past its end raises SIGBUS, so overwriting a model in use would end the process.
// Inside a guarded range the lost pages become zeros instead. The result is then made NaN, which
// also covers a disk that fails; Python names the cause if the file has changed.
#pragma once

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

namespace md {

class Guard {
 public:
  Guard(const void* data, size_t size) {
    [[maybe_unused]] static const bool installed = install();
    for (range_ = ranges_; range_ && range_->end != 0;) range_ = range_->next;
    if (!range_) ranges_ = range_ = new Range{0, 0, ranges_};
    range_->tripped = false;
    range_->start = uintptr_t(data);
    range_->end = uintptr_t(data) + size;
  }
  Guard(const Guard&) = delete;
  ~Guard() { range_->end = 0; }

  bool tripped() const { return range_->tripped; }

 private:
  // Python's lock orders the writers. Entries are reused and never freed, so the handler needs no lock.
  struct Range {
    std::atomic<uintptr_t> start, end;
    Range* next;
    std::atomic<bool> tripped = false;
  };

  static bool install() {
    page_ = sysconf(_SC_PAGESIZE);
    struct sigaction action = {};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO;
    return sigaction(SIGBUS, &action, &previous_) == 0;
  }

  static void handle(int, siginfo_t* info, void*) {
    const uintptr_t at = uintptr_t(info->si_addr), page = at - at % page_;
    for (Range* range = ranges_; range; range = range->next) {
      const uintptr_t end = range->end;
      if (at < range->start || at >= end) continue;
      const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
      if (mmap(reinterpret_cast<void*>(page), end - page, PROT_READ, flags, -1, 0) == MAP_FAILED) break;
      range->tripped = true;
      return;
    }
    sigaction(SIGBUS, &previous_, nullptr);  // Not ours.
    raise(SIGBUS);
  }

  static inline std::atomic<Range*> ranges_ = nullptr;
  static inline struct sigaction previous_;
  static inline uintptr_t page_;
  Range* range_;
};

}  // namespace md
