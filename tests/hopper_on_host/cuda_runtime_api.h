// CUDA C++'s own words, and the calls of its runtime that the fused convolution makes.
#pragma once

#include <cmath>

#include "cuda.h"
#include "fibers.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx host::self->index
#define blockIdx host::self->block->index
#define gridDim host::grid

// clang-format off
struct __nv_bfloat16 { uint16_t bits; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) double2 { double x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct dim3 { unsigned x, y; dim3(unsigned x, unsigned y = 1) : x(x), y(y) {} };

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
enum {
  cudaEnableDefault, cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaLaunchAttributeProgrammaticStreamSerialization, cudaLaunchAttributeClusterDimension
};
struct cudaLaunchAttribute {
  int id;
  struct { int programmaticStreamSerializationAllowed; struct { unsigned x, y, z; } clusterDim; } val;
};
struct cudaLaunchConfig_t {
  dim3 grid, block; size_t bytes; cudaStream_t stream; cudaLaunchAttribute* attributes; unsigned count;
};
// clang-format on

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorLaunchFailure ? "a deadlock, or memory that is gone" : "a bad launch";
}

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaGetDriverEntryPoint(const char*, void** function, int, void*) {
  return *function = reinterpret_cast<void*>(cuTensorMapEncodeTiled), cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, int, size_t bytes) {
  return bytes <= 227 * 1024 ? cudaSuccess : cudaErrorInvalidConfiguration;
}

template <class Kernel, class Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* how, Kernel kernel, const Argument& call) {
  static_assert(sizeof(Argument) <= 4096);
  host::grid = {how->grid.x, how->grid.y};
  for (unsigned row = 0; row < how->grid.y; ++row) {
    if (!host::run_cluster([&] { kernel(call); }, how->grid.x, row, how->block.x, how->bytes)) {
      return cudaErrorLaunchFailure;
    }
  }
  return cudaSuccess;
}

inline void __syncthreads() { host::meet(0, host::threads.size() / host::blocks.size()); }

template <class Value>
Value __shfl_sync(unsigned, Value value, int lane) {
  uint32_t* places = host::self->block->shuffled[threadIdx.x / 32][host::self->shuffles++ % 2];
  std::memcpy(places + threadIdx.x % 32, &value, 4);
  host::meet_warp();
  std::memcpy(&value, places + lane, 4);
  return value;
}

inline float __shfl_xor_sync(unsigned mask, float value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}

template <class Value>
Value __ldcg(const Value* place) {
  return *place;
}

inline void atomicAdd(double* place, double value) { *place += value; }

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
