# The `cpu` kernels. Built on Linux only: see the overrides in pyproject.toml.
cmake_minimum_required(VERSION 3.18)
project(metal_decode LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_compile_options(-ffp-contract=off)  # Rounding must not depend on how a loop was unrolled.

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import mlx.core, os; print(os.path.dirname(mlx.core.__file__))"
  OUTPUT_VARIABLE MLX_PACKAGE OUTPUT_STRIP_TRAILING_WHITESPACE)

set(SOURCES metal_decode/kernels/cpu/native)
nanobind_add_module(_native NB_STATIC NOMINSIZE NB_DOMAIN mlx
  ${SOURCES}/module.cpp ${SOURCES}/matmul.cpp ${SOURCES}/attention.cpp ${SOURCES}/gated_delta.cpp
  ${SOURCES}/elementwise.cpp)
target_include_directories(_native SYSTEM PRIVATE "${MLX_PACKAGE}/include")
# `import mlx.core` has loaded libmlx.so by the time that this module needs it.
target_link_libraries(_native PRIVATE "${MLX_PACKAGE}/lib/libmlx.so" Threads::Threads)

# The inner loops are compiled once for each instruction set, and one is chosen at run time.
function(add_instruction_set name header)
  add_library(${name} OBJECT ${SOURCES}/isa.cpp)
  target_compile_definitions(${name} PRIVATE ISA=${name} MD_SIMD_HEADER="${header}")
  target_compile_options(${name} PRIVATE -O3 -Wall -Wno-psabi ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(portable simd_portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  set(AVX2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 simd_avx2.h ${AVX2})
  # GCC 12 wrongly warns of uninitialized values in its own AVX-512 headers.
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_instruction_set(avx512 simd_avx512.h ${AVX512})
  add_instruction_set(avx512_vnni simd_avx512.h ${AVX512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_instruction_set(neon simd_neon.h -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION metal_decode/kernels/cpu)
