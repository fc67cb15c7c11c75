cmake_minimum_required(VERSION 3.24)
project(cdt_fast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
# pybind11 then leaves link-time optimisation off; it does not mix with nvcc's objects.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# setup.py names the compiler when it finds nvcc.
if(CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES all-major)  # each generation that nvcc knows, plus PTX
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  # The static runtime loads the driver on first use, so the module imports without one.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
endif()

pybind11_add_module(_C csrc/bindings.cpp csrc/sampler.cpp)
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
if(CMAKE_CUDA_COMPILER)
  target_sources(_C PRIVATE csrc/sampler.cu)
  target_compile_definitions(_C PRIVATE CDT_CUDA)
endif()

# The CPU kernels: one source, compiled for each SIMD level; the module chooses when it loads.
option(CDT_SANITIZE "AddressSanitizer, and all vector widths on the baseline instructions" OFF)
find_package(OpenMP COMPONENTS CXX)
target_sources(_C PRIVATE csrc/cpu/bindings.cpp csrc/cpu/support.cpp)

function(add_simd_level name lanes)
  set(sources add_norm attention embed heads matmul optimizer perceptron relu
      trunk_backward trunk_forward trunk_weights)
  list(TRANSFORM sources REPLACE ".+" "csrc/cpu/\\0.cpp")
  add_library(${name} OBJECT ${sources})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE CDT_LEVEL=${name} CDT_LANES=${lanes})
  # No -ffast-math: a NaN must reach the loss.
  target_compile_options(${name} PRIVATE
    -Wall -Wextra -Wno-psabi -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=fast)
  if(CDT_SANITIZE)
    target_compile_options(${name} PRIVATE -fsanitize=address -O1)
  else()
    target_compile_options(${name} PRIVATE ${ARGN})
  endif()
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  target_link_libraries(_C PRIVATE ${name})
endfunction()

add_simd_level(portable 4)
if(CDT_SANITIZE OR CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_simd_level(avx2 8 -mavx2 -mfma -mtune=haswell)
  add_simd_level(avx512 16 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma)
  target_compile_definitions(_C PRIVATE $<IF:$<BOOL:${CDT_SANITIZE}>,CDT_EMULATE_LEVELS,CDT_X86>)
endif()
if(CDT_SANITIZE)
  target_compile_options(_C PRIVATE -fsanitize=address -O0)
  target_link_options(_C PRIVATE -fsanitize=address)
endif()
