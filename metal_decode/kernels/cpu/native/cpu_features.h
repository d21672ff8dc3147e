// Finds which instruction sets this CPU and its operating system support.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace md {

// The fastest comes first. Each needs the features of the flags that CMakeLists.txt compiles it with.
inline std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  unsigned a, b, c, d;  // In older versions of clang, __builtin_cpu_supports does not know F16C.
  const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool has_avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) names.push_back("avx512_vnni");
  if (has_avx512) names.push_back("avx512");
  if (has_avx2) names.push_back("avx2");
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.push_back("neon");
#endif
  names.push_back("portable");
  return names;
}

}  // namespace md
