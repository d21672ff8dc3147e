// Allocators for weights and for scratch buffers.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>

namespace md {

// Allocates zeroed memory from large mappings, so that even small matrices are in huge pages. Mappings double in
// size, so a small model reserves little. A mapping is unmapped when its last allocation is freed.
class Arena {
 public:
  std::shared_ptr<uint8_t> allocate(size_t bytes) {
    bytes = (bytes + 63) / 64 * 64;
    std::shared_ptr<uint8_t> mapping = current_.lock();
    if (!mapping || bytes > size_ - used_) {
      const size_t doubled = mapping ? std::min(2 * size_, kLargestStep) : 0;
      const size_t size = std::max(bytes + 2 * kHugePage, doubled);
      void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (start == MAP_FAILED) throw std::bad_alloc();
      madvise(start, size, MADV_HUGEPAGE);  // Only a hint.
      current_ = mapping = std::shared_ptr<uint8_t>(static_cast<uint8_t*>(start), [size](void* p) { munmap(p, size); });
      size_ = size;
      used_ = -uintptr_t(start) % kHugePage;
    }
    used_ += bytes;
    return {mapping, mapping.get() + used_ - bytes};
  }

 private:
  static constexpr size_t kHugePage = 2 << 20, kLargestStep = 256 << 20;
  std::weak_ptr<uint8_t> current_;
  size_t size_ = 0, used_ = 0;
};

// Uninitialised memory that only grows.
class Scratch {
 public:
  template <class T> T* get(size_t count) {
    const size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line);
    if (lines > lines_) {
      data_.reset(new Line[lines]);
      lines_ = lines;
    }
    return reinterpret_cast<T*>(data_.get());
  }

 private:
  struct alignas(64) Line { char bytes[64]; };
  std::unique_ptr<Line[]> data_;
  size_t lines_ = 0;
};

}  // namespace md
