# Builds the private extension modules of dvdp_kernels. They use none of torch's headers or
# libraries, so one build serves every torch version. setup.py drives this file.
cmake_minimum_required(VERSION 3.24)
project(dvdp_kernels LANGUAGES CXX)

option(DVDP_CUDA "Build the CUDA extension if nvcc is found" ON)
option(DVDP_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
add_compile_options(-Wall -Wno-psabi -fno-math-errno -ffp-contract=fast)
# GCC's own AVX-512 headers trip this warning.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
if(DVDP_SANITIZE)
  add_compile_options(-g1 -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# Apple's compiler has no OpenMP, and the kernels then run on one thread.
find_package(OpenMP)

# ---- CUDA: first, since it takes longest ----

find_program(DVDP_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin
             PATHS /usr/local/cuda)
if(DVDP_CUDA AND DVDP_NVCC)
  # nvcc on the PATH may be a wrapper outside its toolkit, so ask it where that is.
  execute_process(COMMAND ${DVDP_NVCC} --dryrun -E ${PROJECT_SOURCE_DIR}/csrc/band/cuda_kernel.cu
                  OUTPUT_QUIET ERROR_VARIABLE nvcc_steps)
  string(REGEX MATCH "#\\$ TOP=([^\n]*)" _ "${nvcc_steps}")
  file(GLOB toolkit_targets "${CMAKE_MATCH_1}/targets/*")
  set(toolkit ${CMAKE_MATCH_1} ${toolkit_targets})
  find_path(DVDP_CUDA_INCLUDE cuda_runtime_api.h HINTS ${toolkit} PATH_SUFFIXES include REQUIRED)
  find_library(DVDP_CUDART cudart_static HINTS ${toolkit} PATH_SUFFIXES lib64 lib REQUIRED)

  find_package(Threads REQUIRED)

  function(add_cuda_module module source)
    pybind11_add_module(${module} csrc/${source})
    target_include_directories(${module} PRIVATE ${DVDP_CUDA_INCLUDE})
    target_link_libraries(${module} PRIVATE ${DVDP_CUDART} Threads::Threads rt ${CMAKE_DL_LIBS})
    # Keeps this runtime's symbols apart from those of torch's.
    target_link_options(${module} PRIVATE -Wl,--exclude-libs,ALL)
  endfunction()

  # Compiles `source` with the options that follow.
  function(add_cuda_kernel module source variant)
    set(object ${PROJECT_BINARY_DIR}/${module}.${variant}.o)
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${DVDP_NVCC} -std=c++17 -O3 -Xcompiler=-fPIC,-fvisibility=hidden ${ARGN}
              -MD -MF ${object}.d -c ${PROJECT_SOURCE_DIR}/csrc/${source} -o ${object}
      DEPENDS csrc/${source}
      DEPFILE ${object}.d
      COMMAND_EXPAND_LISTS VERBATIM)
    target_sources(${module} PRIVATE ${object})
  endfunction()

  add_cuda_module(_band_cuda band/cuda.cpp)
  foreach(resampling Pool Same Adjoint Halve Spread)
    add_cuda_kernel(_band_cuda band/cuda_kernel.cu ${resampling} -gencode=arch=compute_80,code=sm_80
                    -gencode=arch=compute_80,code=sm_90 -gencode=arch=compute_80,code=compute_80
                    -DDVDP_RESAMPLING=${resampling}
                    $<$<STREQUAL:${resampling},Spread>:-DDVDP_WITH_PROBE>)
  endforeach()

  # Overlapping launches enter CUDA graphs from release 12.3.
  execute_process(COMMAND ${DVDP_NVCC} --version OUTPUT_VARIABLE nvcc_version)
  string(REGEX MATCH "release ([0-9.]+)" _ "${nvcc_version}")
  if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.3)
    add_cuda_module(_fused_conv_cuda fused_conv/hopper_module.cpp)
    foreach(element __nv_bfloat16 __half)
      add_cuda_kernel(_fused_conv_cuda fused_conv/hopper_conv.cu ${element}
                      -gencode=arch=compute_90a,code=sm_90a -DDVDP_ELEMENT=${element})
    endforeach()
  endif()
endif()

# ---- CPU ----

pybind11_add_module(_cpu csrc/common/cpu_module.cpp csrc/band/cpu.cpp csrc/band/cuda_on_host.cpp
                    csrc/group_norm/cpu.cpp csrc/convolution/cpu.cpp csrc/adamw/cpu.cpp)
set_source_files_properties(csrc/band/cuda_on_host.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(_cpu PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

# Compiles the kernel of each family that follows, as the symbol DVDP_KERNEL.
function(add_instruction_set name options)
  foreach(family ${ARGN})
    add_library(${family}_${name} OBJECT csrc/${family}/cpu_kernel.cpp)
    target_compile_definitions(${family}_${name} PRIVATE DVDP_KERNEL=${family}_${name})
    target_compile_options(${family}_${name} PRIVATE ${options})
    target_link_libraries(_cpu PRIVATE ${family}_${name})
  endforeach()
endfunction()

add_instruction_set(baseline "" band group_norm adamw)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma)
  add_instruction_set(avx2 "-mavx2;-mfma;-mf16c" band group_norm adamw convolution)
  add_instruction_set(avx512 "${avx512}" band group_norm adamw convolution)

  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { return __builtin_cpu_supports(\"avx512bf16\"); }"
                            DVDP_AVX512BF16)
  if(DVDP_AVX512BF16)
    add_instruction_set(avx512bf16 "${avx512};-mavx512bf16" convolution)
    target_compile_definitions(_cpu PRIVATE DVDP_AVX512BF16)
  endif()
endif()
