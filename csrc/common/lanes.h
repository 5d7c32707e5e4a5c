// The vector types of the instruction set that this file is compiled for, and their primitives.
// It comes before block_math.h, whose templates look for these overloads where they are defined.
#pragma once

#include <cmath>

#include "element.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace dvdp {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

DVDP_INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints first;
  memcpy(&first, numbers, sizeof first);
  return first;
}

DVDP_INLINE Floats signed_to_float(Words bits) {
  return __builtin_convertvector(Ints(bits), Floats);
}

#if defined(__AVX512F__)

DVDP_INLINE void multiply_wide(Words a, uint32_t b, Words& high, Words& low) {
  const __m512i factor = _mm512_set1_epi64(b);
  const __m512i even = _mm512_mul_epu32(__m512i(a), factor);
  const __m512i odd = _mm512_mul_epu32(_mm512_shuffle_epi32(__m512i(a), _MM_PERM_CDAB), factor);
  high = Words(_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_CDAB));
  low = Words(_mm512_mask_shuffle_epi32(even, 0xAAAA, odd, _MM_PERM_CDAB));
}
DVDP_INLINE Floats square_root(Floats value) { return _mm512_sqrt_ps(value); }
DVDP_INLINE Floats pick(Floats a, Floats b, Ints index) {
  return _mm512_permutex2var_ps(a, __m512i(index), b);
}
DVDP_INLINE Words zero_extend(Halves bits) { return Words(_mm512_cvtepu16_epi32(__m256i(bits))); }
DVDP_INLINE Halves truncate(Words bits) { return Halves(_mm512_cvtepi32_epi16(__m512i(bits))); }
DVDP_INLINE Floats from_float16(Halves bits) { return _mm512_cvtph_ps(__m256i(bits)); }
DVDP_INLINE Halves to_float16(Floats value) { return Halves(_mm512_cvtps_ph(value, 0)); }
DVDP_INLINE void store_some(void* to, Floats value, int count) {
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), value);
}
DVDP_INLINE void store_some(void* to, Halves bits, int count) {
  _mm256_mask_storeu_epi16(to, __mmask16((1u << count) - 1), __m256i(bits));
}

#else

template <class Vector>
DVDP_INLINE void store_some(void* to, Vector value, int count) {
  memcpy(to, &value, count * (sizeof value / kLanes));
}

#if defined(__AVX2__)

DVDP_INLINE void multiply_wide(Words a, uint32_t b, Words& high, Words& low) {
  const __m256i factor = _mm256_set1_epi64x(b);
  const __m256i even = _mm256_mul_epu32(__m256i(a), factor);
  const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(__m256i(a), 32), factor);
  high = Words(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xAA));
  low = Words(_mm256_blend_epi32(even, _mm256_slli_epi64(odd, 32), 0xAA));
}
DVDP_INLINE Floats square_root(Floats value) { return _mm256_sqrt_ps(value); }
DVDP_INLINE Floats pick(Floats a, Floats b, Ints index) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(a, __m256i(index)),
                          _mm256_permutevar8x32_ps(b, __m256i(index)), __m256(index << 28));
}
DVDP_INLINE Words zero_extend(Halves bits) { return Words(_mm256_cvtepu16_epi32(__m128i(bits))); }
DVDP_INLINE Halves truncate(Words bits) {
  const __m256i all = __m256i(bits);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}
DVDP_INLINE Floats from_float16(Halves bits) { return _mm256_cvtph_ps(__m128i(bits)); }
DVDP_INLINE Halves to_float16(Floats value) { return Halves(_mm256_cvtps_ph(value, 0)); }

#else  // 128-bit vectors, which the compiler maps to SSE2 or NEON

DVDP_INLINE void multiply_wide(Words a, uint32_t b, Words& high, Words& low) {
#ifdef __aarch64__
  const uint32x4_t front = vreinterpretq_u32_u64(vmull_n_u32(vget_low_u32(a), b));
  const uint32x4_t back = vreinterpretq_u32_u64(vmull_high_n_u32(a, b));
  high = vuzp2q_u32(front, back), low = vuzp1q_u32(front, back);
#else
  const auto upper = [&](int i) { return uint32_t(uint64_t(a[i]) * b >> 32); };
  high = Words{upper(0), upper(1), upper(2), upper(3)}, low = a * b;
#endif
}
DVDP_INLINE Floats square_root(Floats v) {
  return Floats{std::sqrt(v[0]), std::sqrt(v[1]), std::sqrt(v[2]), std::sqrt(v[3])};
}
DVDP_INLINE Floats pick(Floats a, Floats b, Ints index) {
#ifdef __aarch64__
  const uint8x16x2_t table = {{uint8x16_t(a), uint8x16_t(b)}};
  return Floats(vqtbl2q_u8(table, uint8x16_t(index * 0x04040404 + 0x03020100)));
#else
  const float both[] = {a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
  return Floats{both[index[0]], both[index[1]], both[index[2]], both[index[3]]};
#endif
}
DVDP_INLINE Words zero_extend(Halves bits) { return __builtin_convertvector(bits, Words); }
DVDP_INLINE Halves truncate(Words bits) { return __builtin_convertvector(bits, Halves); }
DVDP_INLINE Floats from_float16(Halves bits) {
  const auto lane = [&](int i) { return widen(Float16{bits[i]}); };
  return Floats{lane(0), lane(1), lane(2), lane(3)};
}
DVDP_INLINE Halves to_float16(Floats value) {
  Float16 halves[kLanes];
  for (int i = 0; i < kLanes; ++i) narrow(value[i], halves[i]);
  return Halves{halves[0].bits, halves[1].bits, halves[2].bits, halves[3].bits};
}

#endif
#endif

template <class Vector>
DVDP_INLINE Vector load_unaligned(const void* from) {
  Vector value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class Vector>
DVDP_INLINE void store_unaligned(void* to, Vector value) {
  memcpy(to, &value, sizeof value);
}

DVDP_INLINE Floats load_lanes(const float* from) { return load_unaligned<Floats>(from); }
DVDP_INLINE Floats load_lanes(const BFloat16* from) {
  return Floats(zero_extend(load_unaligned<Halves>(from)) << 16);
}
DVDP_INLINE Floats load_lanes(const Float16* from) {
  return from_float16(load_unaligned<Halves>(from));
}

// Within ±limit. NaN stays NaN.
DVDP_INLINE Floats limited(Floats value, float limit) {
  const Floats high = Floats{} + limit, low = -high;
#if defined(__AVX512F__)
  return _mm512_max_ps(low, _mm512_min_ps(high, value));
#elif defined(__AVX2__)
  return _mm256_max_ps(low, _mm256_min_ps(high, value));
#else
  return value > high ? high : value < low ? low : value;
#endif
}

// For powers within ±126. Half-precision results would round the series' last terms away.
template <class Element>
DVDP_INLINE Floats exp2_lanes(Floats power) {
  // 2ⁿ·2ᶠ with |f| ≤ ½
  const Floats shifted = power + (0x1.8p23f + 127);
  const Floats f = power - (shifted - (0x1.8p23f + 127));
  Floats series;
  if constexpr (sizeof(Element) == 4) {
    series = (f * 1.5403530e-4f + 1.3333558e-3f) * f + 9.6181291e-3f;
    series = ((series * f + 5.5504109e-2f) * f + 0.24022651f) * f + 0.69314718f;
  } else {
    series = ((f * 9.5828e-3f + 5.59064e-2f) * f + 0.240241f) * f + 0.6931242f;
  }
  return (series * f + 1.f) * Floats(Words(shifted) << 23);
}

// Combines all lanes, and gives each the result.
template <class Combine>
DVDP_INLINE Floats across_lanes(Floats value, Combine combine) {
#pragma GCC unroll 4
  for (int distance = 1; distance < kLanes; distance *= 2) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const Floats other = distance == 1   ? _mm256_permute_ps(value, 0xB1)
                         : distance == 2 ? _mm256_permute_ps(value, 0x4E)
                                         : _mm256_permute2f128_ps(value, value, 1);
#else
    const Floats other = pick(value, value, lane_numbers() ^ distance);
#endif
    value = combine(value, other);
  }
  return value;
}

DVDP_INLINE Floats as_stored(const float*, Floats value) { return value; }
DVDP_INLINE Halves as_stored(const BFloat16*, Floats value) {
#ifdef __AVX512BF16__
  return Halves(_mm512_cvtneps_pbh(value));
#elif defined(__AVX512F__)
  // bfloat16_bits, in half the instructions.
  const Words bits = Words(value), lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Words half = (bits & 0x10000u) != 0 ? Words{} + 0x8000u : Words{} + 0x7fffu;
  const Words rounded = value == value ? bits + half : Words{} + 0x7fc00000u;
  const __m512i upper = _mm512_zextsi256_si512(__m256i(truncate(2 * lane + 1)));
  return Halves(_mm512_castsi512_si256(_mm512_permutexvar_epi16(upper, __m512i(rounded))));
#elif defined(__AVX2__)
  // bfloat16_bits, in two thirds of the instructions. A NaN gets all its bits set.
  const Words bits = Words(value);
  const Words rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) | Words(value != value);
  const __m256i upper =
      _mm256_shuffle_epi8(__m256i(rounded), _mm256_set1_epi64x(0x0f0e0b0a07060302));
  return Halves(_mm256_castsi256_si128(_mm256_permute4x64_epi64(upper, 0x08)));
#else
  return truncate(bfloat16_bits(Words(value)));
#endif
}
DVDP_INLINE Halves as_stored(const Float16*, Floats value) { return to_float16(value); }

template <class Element>
DVDP_INLINE void store_lanes(Element* to, Floats value) {
  store_unaligned(to, as_stored(to, value));
}

}  // namespace dvdp
