// What this processor can run, of the instruction sets that CMakeLists.txt compiles kernels for.
#pragma once

#ifdef __x86_64__
namespace dvdp {

inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

inline bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512dq");
}

}  // namespace dvdp

// The build of a kernel for the instruction set that dvdp_kernels._cpu knows by this name.
#define DVDP_KERNEL_NAMED(stem, name) \
  (name == "avx512" ? stem##_avx512 : name == "avx2" ? stem##_avx2 : stem##_baseline)
#else
#define DVDP_KERNEL_NAMED(stem, name) stem##_baseline
#endif
