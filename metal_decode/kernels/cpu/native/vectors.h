// Vector types of the instruction set's own width, MD_VECTOR_BYTES. Arithmetic on them uses the compiler's vector
// extensions. Everything here and in the headers that include it has internal linkage and uses no library templates,
// so that the linker can never give one instruction set's code to another.
#pragma once

#include <cstdint>
#include <cstring>

#define MD_INLINE static inline __attribute__((always_inline))
#define MD_METHOD inline __attribute__((always_inline))
#define MD_LAMBDA __attribute__((always_inline))
#define MD_NOINLINE __attribute__((noinline))
#define MD_UNROLL _Pragma("GCC unroll 32")
#define MD_KEEP_LOOP _Pragma("GCC unroll 1")

namespace md {
namespace {

constexpr int kLanes = MD_VECTOR_BYTES / 4;  // The number of 32-bit lanes.
constexpr int kParts = 16 / kLanes;          // This many vectors hold the 16 rows of a strip, or a block of 16 keys.

typedef float F32xN __attribute__((vector_size(MD_VECTOR_BYTES)));
typedef int32_t I32xN __attribute__((vector_size(MD_VECTOR_BYTES)));
typedef uint32_t U32xN __attribute__((vector_size(MD_VECTOR_BYTES)));
typedef int16_t I16xN __attribute__((vector_size(MD_VECTOR_BYTES)));
typedef uint16_t U16xN __attribute__((vector_size(MD_VECTOR_BYTES)));
typedef int8_t I8xN __attribute__((vector_size(MD_VECTOR_BYTES)));
typedef uint8_t U8xN __attribute__((vector_size(MD_VECTOR_BYTES)));

template <class T> MD_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class T> MD_INLINE void store(void* to, T value) { memcpy(to, &value, sizeof value); }
template <class T> MD_INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> MD_INLINE T max(T a, T b) { return a > b ? a : b; }

// Field i of a word that has Count fields of equal width.
template <int Count> MD_INLINE uint32_t field(uint32_t word, int i) {
  return word >> 32 / Count * i & ((1 << 32 / Count) - 1);
}

MD_INLINE F32xN splat(float x) { return x - F32xN{}; }
MD_INLINE U32xN splat(uint32_t x) { return x - U32xN{}; }
MD_INLINE F32xN to_float(I32xN x) { return __builtin_convertvector(x, F32xN); }

MD_INLINE U32xN lane_numbers() {
  constexpr uint32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<U32xN>(kNumbers);
}

}  // namespace
}  // namespace md
