// Transforms one panel of filters into the layout [point][input / kDepth][output in the panel].
#pragma once

#include <type_traits>

#include "tiles.h"

namespace dvdp {
namespace {

DVDP_INLINE void transpose(Floats* rows) {
#ifndef __AVX512F__  // `pick` takes AVX2 three instructions, two of them slow.
  Floats pairs[8], quads[8];
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const int from = i / 2 * 4 + i % 2;
    quads[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_insertf128_ps(quads[i], _mm256_castps256_ps128(quads[i + 4]), 1);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
#else
  Ints zip;
  for (int lane = 0; lane < kLanes; ++lane) zip[lane] = lane / 2 + lane % 2 * kLanes;
#pragma GCC unroll 4
  for (int done = 1; done < kLanes; done *= 2) {
    Floats zipped[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      zipped[i] = pick(rows[i / 2], rows[i / 2 + kLanes / 2], zip + i % 2 * (kLanes / 2));
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
#endif
}

// Reads kLanes inputs of kLanes outputs as [input][tap], with the outputs in the lanes.
template <class Source>
__attribute__((noinline)) void read_taps(const Filters& filters, int taps, int64_t output,
                                         int64_t input, Floats* values) {
  const auto [per_output, per_input, per_tap] = filters.strides;
  const Source* const first =
      static_cast<const Source*>(filters.data) + output * per_output + input * per_input;
  if (per_output == 1) {
    for (int k = 0; k < kLanes; ++k) {
      for (int tap = 0; tap < taps; ++tap) {
        const Source* const from = first + k * per_input + tap * per_tap;
        __builtin_prefetch(from + kLanes * per_input, 0, 2);
        values[k * taps + tap] = load_lanes(from);
      }
    }
    return;
  }
  if (per_tap < 0) {  // An adjoint's outputs, whose taps lie between them, in reverse.
    for (int k = 0; k < kLanes; ++k) {
      const Source* const from = first + k * per_input - (taps - 1);
      float run[kMostTaps * kLanes];
      for (int part = 0; part < taps; ++part) {
        __builtin_prefetch(from + kLanes * per_input + part * kLanes, 0, 2);
        store_lanes(run + part * kLanes, load_lanes(from + part * kLanes));
      }
      Floats rows[kLanes];
      static_assert(kLanes >= kMostTaps - 1);
      // Row i begins at output i's second tap, so that no row reads past the run.
      for (int i = 0; i < kLanes; ++i) {
        values[k * taps + taps - 1][i] = run[i * taps];
        rows[i] = Floats{};
        memcpy(&rows[i], run + i * taps + 1, (kMostTaps - 1) * sizeof(float));
      }
      transpose(rows);
      for (int tap = 0; tap < taps - 1; ++tap) values[k * taps + tap] = rows[taps - 2 - tap];
    }
    return;
  }
  const bool by_tap = per_input == 1;
  for (int part = 0; part < taps; ++part) {
    Floats rows[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = load_lanes(first + i * per_output + part * (by_tap ? per_tap : kLanes));
    }
    transpose(rows);
    Floats* const to = values + part * (by_tap ? 1 : kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) to[i * (by_tap ? taps : 1)] = rows[i];
  }
}

template <class Scheme>
__attribute__((noinline)) void pack(const Filters& filters, int64_t panel, char* packed) {
  const int64_t vectors = panel_width(filters.outputs) / kLanes, runs = filters.inputs / kLanes;
  const int64_t row_bytes = vectors * sizeof(Words);
  const int64_t stride = point_bytes(filters.inputs / kDepth * row_bytes);
  const auto read = with_values(
      filters, [](auto* values) { return &read_taps<std::remove_pointer_t<decltype(values)>>; });
  for (int64_t index = 0; index < vectors * runs; ++index) {  // in the order of the result
    const int64_t vector = index % vectors, input = index / vectors * kLanes;
    Floats taps[kLanes * kTaps<Scheme>];
    read(filters, kTaps<Scheme>, (panel * vectors + vector) * kLanes, input, taps);
    char* to = packed + input / kDepth * row_bytes + vector * sizeof(Words);
    for (int k = 0; k < kLanes; k += kDepth, to += row_bytes) {
      Floats first[kPoints<Scheme>], second[kPoints<Scheme>];
      both_ways<Scheme::filter>(taps + k * kTaps<Scheme>, first);
      both_ways<Scheme::filter>(taps + (k + kDepth - 1) * kTaps<Scheme>, second);
#pragma GCC unroll 36
      for (int i = 0; i < kPoints<Scheme>; ++i) {
        store_unaligned(to + i * stride, interleaved(first[i], second[i]));
      }
    }
  }
}

}  // namespace
}  // namespace dvdp
