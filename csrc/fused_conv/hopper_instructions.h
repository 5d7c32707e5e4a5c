// The Hopper instructions that CUDA C++ has no function for. Addresses are in shared memory.
// tests/hopper_on_host has a twin of this file.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#define DVDP_DEVICE __device__ __forceinline__

namespace dvdp::hopper {

DVDP_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory;
}

DVDP_DEVICE uint32_t address(const void* shared) { return __cvta_generic_to_shared(shared); }

DVDP_DEVICE void idle(uint32_t cycles) {
  for (const uint32_t start = clock(); uint32_t(clock()) - start < cycles;) continue;
}

// ---- Between kernels ----

DVDP_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

DVDP_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// ---- Barriers ----

// True in one thread of the warp.
DVDP_DEVICE bool elected() {
  uint32_t one;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(one));
  return one;
}

// Tells the compiler that a value is the same in the whole warp, and is not to be made again.
DVDP_DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }

DVDP_DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DVDP_DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DVDP_DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DVDP_DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

DVDP_DEVICE void sync_warp_group(int group) {
  asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}

DVDP_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

DVDP_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Orders the shared-memory writes seen so far before the copy engine's and tensor cores' accesses.
DVDP_DEVICE void publish_to_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- Copies ----

// 16 bytes, or zeros if not `inside`.
DVDP_DEVICE void copy_async(uint32_t to, const void* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(inside ? 16 : 0)
               : "memory");
}

DVDP_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Arrives at `barrier`, whose phase then waits for the box too.
DVDP_DEVICE void copy_box(uint32_t to, const CUtensorMap* map, int x, int y, int z, int bytes,
                          uint32_t barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%2], %6;\n"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %7}], [%2];" ::"r"(to),
      "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(bytes), "r"(0)
      : "memory");
}

DVDP_DEVICE float4 load_from_block(uint32_t address, int rank) {
  float4 v;
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
      : "r"(address), "r"(rank)
      : "memory");
  return v;
}

// ---- Registers and arithmetic ----

template <int Count>
DVDP_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
DVDP_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

// SiLU of twice `half`. Its error is at most that of rounding a float16 of that size.
DVDP_DEVICE float silu_of_twice(float half) {
  float gate;
  asm("tanh.approx.f32 %0, %1;" : "=f"(gate) : "f"(half));
  return half + half * gate;
}

template <class Element>
DVDP_DEVICE float2 widen(uint32_t pair) {
  if constexpr (std::is_same_v<Element, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
}

template <class Element>
DVDP_DEVICE uint32_t narrow(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

// ---- Tensor cores ----

DVDP_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DVDP_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
DVDP_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of the sums across the start or the end of the products.
template <int Count>
DVDP_DEVICE void pin(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// clang-format off
#define DVDP_NAMES_16 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define DVDP_NAMES_32 DVDP_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define DVDP_NAMES_64 DVDP_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define DVDP_NAMES_128 DVDP_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, " \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, " \
  "%98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define DVDP_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define DVDP_SUMS_16(i) DVDP_SUMS_4(i), DVDP_SUMS_4(i + 4), DVDP_SUMS_4(i + 8), DVDP_SUMS_4(i + 12)
#define DVDP_SUMS_32(i) DVDP_SUMS_16(i), DVDP_SUMS_16(i + 16)
#define DVDP_SUMS_64(i) DVDP_SUMS_32(i), DVDP_SUMS_32(i + 32)
#define DVDP_SUMS_128(i) DVDP_SUMS_64(i), DVDP_SUMS_64(i + 64)
#define DVDP_PRODUCT(type, count, pixels, operands)                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #pixels "k16.f32." type "." type " {" \
               DVDP_NAMES_##count "}, " operands ", 1, 1, 1, 0, 0;"                      \
               : DVDP_SUMS_##count(0) : "l"(a), "l"(b))
#define DVDP_MULTIPLY(count, pixels, operands)                              \
  template <class Element>                                                  \
  DVDP_DEVICE void multiply(float (&sums)[count], uint64_t a, uint64_t b) { \
    if constexpr (std::is_same_v<Element, __half>) {                        \
      DVDP_PRODUCT("f16", count, pixels, operands);                         \
    } else {                                                                \
      DVDP_PRODUCT("bf16", count, pixels, operands);                        \
    }                                                                       \
  }

// sums += a·bᵀ, for 64 rows of a, twice as many rows of b as there are sums, and 16 columns.
DVDP_MULTIPLY(16, 32, "%16, %17")
DVDP_MULTIPLY(32, 64, "%32, %33")
DVDP_MULTIPLY(64, 128, "%64, %65")
DVDP_MULTIPLY(128, 256, "%128, %129")
// clang-format on

}  // namespace dvdp::hopper
