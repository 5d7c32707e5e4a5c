// Single elements: their storage types, and conversion to and from the arithmetic's.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define DVDP_INLINE __host__ __device__ __forceinline__
#else
#define DVDP_INLINE inline __attribute__((always_inline))
#endif
#ifdef __CUDA_ARCH__
#define DVDP_UNROLL _Pragma("unroll")
#define DVDP_NO_UNROLL _Pragma("unroll 1")
#elif defined(DVDP_KERNEL)
#define DVDP_UNROLL _Pragma("GCC unroll 10")
#define DVDP_NO_UNROLL
#else
#define DVDP_UNROLL
#define DVDP_NO_UNROLL
#endif

namespace dvdp {

enum class DType : int { Float32, BFloat16, Float16, Float64 };

DVDP_INLINE int element_size(DType dtype) {
  return dtype == DType::Float32 ? 4 : dtype == DType::Float64 ? 8 : 2;
}

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class To, class From>
DVDP_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

DVDP_INLINE float widen(float value) { return value; }
DVDP_INLINE double widen(double value) { return value; }
DVDP_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t(value.bits) << 16); }

DVDP_INLINE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#elif defined(__aarch64__)
  return bit_cast<__fp16>(value.bits);
#else
  const uint32_t magnitude = value.bits & 0x7fffu, sign = uint32_t(value.bits >> 15) << 31;
  const uint32_t bits = magnitude < 0x400    ? bit_cast<uint32_t>(float(magnitude) * 0x1p-24f)
                        : magnitude < 0x7c00 ? (magnitude << 13) + (112u << 23)
                                             : (magnitude << 13) | 0x7f800000u;
  return bit_cast<float>(bits | sign);
#endif
}

// Rounds to nearest, ties to even. `Bits` is uint32_t, or a vector of them.
template <class Bits>
DVDP_INLINE Bits bfloat16_bits(Bits bits) {
  const Bits rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  return (bits & 0x7fffffffu) > 0x7f800000u ? Bits{} + 0x7fc0u : rounded;
}

DVDP_INLINE void narrow(float value, float& to) { to = value; }
DVDP_INLINE void narrow(double value, double& to) { to = value; }

DVDP_INLINE void narrow(float value, BFloat16& to) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
#else
  to.bits = uint16_t(bfloat16_bits(bit_cast<uint32_t>(value)));
#endif
}

DVDP_INLINE void narrow(float value, Float16& to) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
#elif defined(__aarch64__)
  to.bits = bit_cast<uint16_t>(__fp16(value));
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
  uint32_t half;
  if (magnitude >= 143u << 23) {
    half = magnitude > 0x7f800000u ? 0x7e00 : 0x7c00;
  } else if (magnitude < 113u << 23) {
    // Floats in [0.5, 1) are 2⁻²⁴ apart, as subnormal halves are, so this sum does the rounding.
    half = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<uint32_t>(0.5f);
  } else {
    half = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  }
  to.bits = uint16_t(half | bits >> 31 << 15);
#endif
}

// Two neighbouring elements in one word, which is one instruction on a GPU.
template <class Half>
DVDP_INLINE uint32_t narrow_pair(float first, float second) {
#ifdef __CUDA_ARCH__
  uint32_t word;
  if constexpr (std::is_same_v<Half, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
#else
  Half low, high;
  narrow(first, low), narrow(second, high);
  return low.bits | uint32_t(high.bits) << 16;
#endif
}

}  // namespace dvdp
