// Runs one dispatch twice, in opposite orders: a fiber for each GPU thread, and one threadgroup at a time.
//
// argv:   the kernel, as a shared library; then "flush", for a GPU that reads subnormal halves as zero.
// stdin:  uint64 grid[3], threadgroup[3], input count, output count, each buffer's size; the inputs.
// stdout: for each order, the outputs; the bytes loaded from each input, as uint64.
// Each buffer is a heap block of its exact size, so AddressSanitizer knows where it ends.
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

using Triple = std::array<uint32_t, 3>;

// In the order of ATTRIBUTES in compiler.py.
struct Ids {
  Triple threadgroup_position_in_grid, thread_position_in_threadgroup, thread_position_in_grid, threadgroups_per_grid;
  uint32_t simdgroup_index_in_threadgroup, thread_index_in_simdgroup;
};

namespace {

constexpr size_t kLanes = 32, kMaxThreads = 1024, kStackBytes = 1 << 16;

enum class State { kRunnable, kAtSum, kAtMax, kAtPrefixSum, kAtShuffle, kAtMatrix, kAtBarrier, kDone };

struct Fiber {
  ucontext_t context;
  State state;
  Ids ids;
  uint32_t line;
  float* values;
  jmp_buf parked;
  bool started;
  alignas(64) char stack[kStackBytes];
};

void (*entry)(void** buffers, const Ids* ids);
char *tgmem_start, *tgmem_end;
Fiber fibers[kMaxThreads];
Fiber* current;
jmp_buf scheduler;
std::vector<void*> buffers;
bool reversed, flushes_subnormal_halves;
std::vector<size_t> sizes;
std::vector<uint64_t> loaded_bytes;
// libc's own: AddressSanitizer's wrappers clear a whole stack's shadow on every switch.
void* const libc = dlopen("libc.so.6", RTLD_NOW);
const auto set_jump = reinterpret_cast<int (*)(jmp_buf)>(dlsym(libc, "_setjmp"));
const auto long_jump = reinterpret_cast<void (*)(jmp_buf, int)>(dlsym(libc, "_longjmp"));

// Unlike swapcontext, this makes no system call. Nothing here is used after the second return.
[[gnu::noinline]] void switch_to(jmp_buf from, jmp_buf to, const ucontext_t* unstarted = nullptr) {
  if (set_jump(from)) return;
  if (unstarted) setcontext(unstarted);
  long_jump(to, 1);
  __builtin_trap();  // A tail call would give up the frame that we return to.
}

[[noreturn]] void fail(const char* fault) {
  fprintf(stderr, "%s\n", fault);
  exit(1);
}

void park(State state, uint32_t line) {
  current->state = state;
  current->line = line;
  switch_to(current->parked, scheduler);
}

// A fiber serves one thread of each threadgroup in turn, because starting a fiber takes a system call.
void start() {
  for (;;) {
    entry(buffers.data(), &current->ids);
    park(State::kDone, 0);
  }
}

bool all_at(std::span<Fiber> group, State state) {
  return std::ranges::all_of(group, [&](Fiber& f) { return f.state == state && f.line == group[0].line; });
}

// Each lane gives its two elements of A, B and C, and gets those of A B + C in place of C's.
void multiply_accumulate(std::span<Fiber> lanes) {
  float matrices[3][8][8];
  const auto row = [](size_t lane) { return (lane >> 1 & 3) | (lane >> 2 & 4); };
  const auto column = [](size_t lane) { return (lane << 1 & 2) | (lane >> 1 & 4); };
  for (size_t lane = 0; lane < kLanes; lane++) {
    for (int i = 0; i < 6; i++) matrices[i / 2][row(lane)][column(lane) + i % 2] = lanes[lane].values[i];
  }
  for (size_t lane = 0; lane < kLanes; lane++) {
    for (int e = 0; e < 2; e++) {
      for (int k = 0; k < 8; k++) lanes[lane].values[4 + e] += matrices[0][row(lane)][k] * matrices[1][k][column(lane) + e];
    }
  }
}

// Runs a simdgroup until each lane is done or at a barrier.
void run_simdgroup(std::span<Fiber> lanes) {
  for (;;) {
    for (size_t i = 0; i < lanes.size(); i++) {
      current = &lanes[reversed ? lanes.size() - 1 - i : i];
      if (current->state != State::kRunnable) continue;
      switch_to(scheduler, current->parked, std::exchange(current->started, true) ? nullptr : &current->context);
    }
    if (std::ranges::all_of(lanes, [](Fiber& f) { return f.state == State::kAtBarrier || f.state == State::kDone; })) return;
    if (all_at(lanes, State::kAtSum)) {
      float sum = 0;
      for (Fiber& lane : lanes) sum += *lane.values;
      for (Fiber& lane : lanes) *lane.values = sum;
    } else if (all_at(lanes, State::kAtMax)) {
      float largest = -INFINITY;
      for (Fiber& lane : lanes) largest = std::fmax(largest, *lane.values);
      for (Fiber& lane : lanes) *lane.values = largest;
    } else if (all_at(lanes, State::kAtPrefixSum)) {
      float sum = 0;
      for (Fiber& lane : lanes) sum += std::exchange(*lane.values, sum);
    } else if (lanes.size() == kLanes && all_at(lanes, State::kAtShuffle)) {
      // Each lane gives its value and the mask, and gets the other lane's value after them.
      for (size_t i = 0; i < kLanes; i++) lanes[i].values[2] = lanes[(i ^ size_t(lanes[i].values[1])) % kLanes].values[0];
    } else if (lanes.size() == kLanes && all_at(lanes, State::kAtMatrix)) {
      multiply_accumulate(lanes);
    } else {
      fail("divergent simd_sum, other reduction, shuffle or simdgroup matrix");
    }
    for (Fiber& lane : lanes) lane.state = State::kRunnable;
  }
}

void run_threadgroup(std::span<Fiber> threads) {
  for (volatile char* byte = tgmem_start; byte != tgmem_end; byte = byte + 1) *byte = char(0xff);  // NaNs.
  const size_t simdgroups = (threads.size() + kLanes - 1) / kLanes;
  for (;;) {
    for (size_t i = 0; i < simdgroups; i++) {
      const size_t first = kLanes * (reversed ? simdgroups - 1 - i : i);
      run_simdgroup(threads.subspan(first, std::min(kLanes, threads.size() - first)));
    }
    if (all_at(threads, State::kDone)) return;
    if (!all_at(threads, State::kAtBarrier)) fail("divergent barrier");
    for (Fiber& thread : threads) thread.state = State::kRunnable;
  }
}

Triple unflatten(uint64_t index, Triple size) {
  return {uint32_t(index % size[0]), uint32_t(index / size[0] % size[1]), uint32_t(index / size[0] / size[1])};
}

// As in Metal's dispatchThreads, threadgroups at the grid's edge are cut short.
void dispatch(Triple grid, Triple full) {
  if (uint64_t(full[0]) * full[1] * full[2] > kMaxThreads) fail("more than 1024 threads in a threadgroup");
  Triple groups, size;
  for (int d = 0; d < 3; d++) groups[d] = (grid[d] + full[d] - 1) / full[d];
  const uint64_t count = uint64_t(groups[0]) * groups[1] * groups[2];
  for (uint64_t g = 0; g < count; g++) {
    const Triple group = unflatten(reversed ? count - 1 - g : g, groups);
    for (int d = 0; d < 3; d++) size[d] = std::min(full[d], grid[d] - group[d] * full[d]);
    const std::span threads(fibers, size[0] * size[1] * size[2]);
    for (uint32_t i = 0; i < threads.size(); i++) {
      Fiber& f = threads[i];
      f.ids = {group, unflatten(i, size), {}, groups, uint32_t(i / kLanes), uint32_t(i % kLanes)};
      for (int d = 0; d < 3; d++)
        f.ids.thread_position_in_grid[d] = group[d] * full[d] + f.ids.thread_position_in_threadgroup[d];
      f.state = State::kRunnable;
      if (f.started) continue;
      getcontext(&f.context);
      f.context.uc_stack = {f.stack, 0, kStackBytes};
      makecontext(&f.context, start, 0);
    }
    run_threadgroup(threads);
  }
}

uint64_t read_number() {
  uint64_t number;
  if (fread(&number, sizeof number, 1, stdin) != 1) fail("the job is cut short");
  return number;
}

}  // namespace

extern "C" void emulator_barrier(uint32_t line) { park(State::kAtBarrier, line); }

extern "C" float emulator_reduce(float value, int kind, uint32_t line) {
  current->values = &value;
  park(std::array{State::kAtSum, State::kAtMax, State::kAtPrefixSum}[kind], line);
  return value;
}

extern "C" float emulator_shuffle_xor(float value, uint32_t mask, uint32_t line) {
  float values[3] = {value, float(mask)};
  current->values = values;
  park(State::kAtShuffle, line);
  return values[2];
}

extern "C" void emulator_multiply_accumulate(float* values, uint32_t line) {
  current->values = values;
  park(State::kAtMatrix, line);
}

// x86-64 has no half arithmetic, so a kernel calls this for every half that it uses.
extern "C" float __extendhfsf2(_Float16 half) {
  const int bits = std::bit_cast<uint16_t>(half), exponent = bits >> 10 & 31, mantissa = bits & 1023;
  float magnitude = mantissa ? NAN : INFINITY;
  if (exponent == 0) magnitude = flushes_subnormal_halves ? 0.0f : float(mantissa) * 0x1p-24f;
  else if (exponent < 31) magnitude = std::bit_cast<float>((exponent + 112) << 23 | mantissa << 13);
  return bits >> 15 ? -magnitude : magnitude;
}

// A kernel that is built to count calls one of these before each load.
#define COUNT_LOADS(bytes)                                                                          \
  extern "C" void __sanitizer_cov_load##bytes(const char* at) {                                     \
    for (size_t i = 0; i < buffers.size(); i++) {                                                   \
      if (uintptr_t(at) - uintptr_t(buffers[i]) < sizes[i]) loaded_bytes[i] += bytes;               \
    }                                                                                               \
  }
COUNT_LOADS(1) COUNT_LOADS(2) COUNT_LOADS(4) COUNT_LOADS(8) COUNT_LOADS(16)

int main(int argc, char** argv) {
  flushes_subnormal_halves = argc > 2;
  void* kernel = dlopen(argv[1], RTLD_NOW);
  if (!kernel) fail(dlerror());
  entry = reinterpret_cast<decltype(entry)>(dlsym(kernel, "entry"));
  tgmem_start = static_cast<char*>(dlsym(kernel, "tgmem_start"));
  tgmem_end = static_cast<char*>(dlsym(kernel, "tgmem_end"));
  Triple grid, threadgroup;
  for (auto& size : grid) size = read_number();
  for (int d = 0; d < 3; d++) threadgroup[d] = std::min<uint32_t>(read_number(), grid[d]);
  const size_t inputs = read_number();
  sizes.resize(inputs + read_number());
  loaded_bytes.resize(sizes.size());
  for (auto& size : sizes) size = read_number();
  std::vector<int> second_fills(sizes.size() - inputs);  // What each output holds before the run in reverse order.
  for (auto& fill : second_fills) fill = read_number();
  buffers.resize(sizes.size());
  for (size_t i = 0; i < sizes.size(); i++) {
    if (posix_memalign(&buffers[i], 256, sizes[i])) fail("out of memory");
    if (i < inputs && fread(buffers[i], 1, sizes[i], stdin) != sizes[i]) fail("the job is cut short");
  }
  for (const bool order : {false, true}) {
    reversed = order;
    std::ranges::fill(loaded_bytes, 0);
    for (size_t i = inputs; i < sizes.size(); i++)  // An unwritten element shows.
      memset(buffers[i], order ? second_fills[i - inputs] : 0xff, sizes[i]);
    dispatch(grid, threadgroup);
    for (size_t i = inputs; i < sizes.size(); i++) fwrite(buffers[i], 1, sizes[i], stdout);
    fwrite(loaded_bytes.data(), sizeof(uint64_t), inputs, stdout);
  }
  fflush(stdout);
  _exit(0);
}
