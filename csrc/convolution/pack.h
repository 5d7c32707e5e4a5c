// Transforms one panel of filters into the layout [point][input / kDepth][output in the panel].
#pragma once

#include "tiles.h"

namespace dvdp {
namespace {

DVDP_INLINE void transpose(Floats* rows) {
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
  // These outputs' values are one stretch of memory. The next is fetched in order meanwhile.
  const Source* ahead = first - input * per_input + kLanes * (per_output + input * taps);
  const bool by_tap = per_input == 1;
  for (int part = 0; part < taps; ++part) {
    Floats rows[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i, ahead += kLanes) {
      __builtin_prefetch(ahead, 0, 2);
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
  const auto read = filters.is_float ? read_taps<float> : read_taps<BFloat16>;
  const bool outputs_adjacent = filters.strides[0] == 1;
  for (int64_t index = 0; index < vectors * runs; ++index) {  // in the order of the source
    const int64_t vector = outputs_adjacent ? index % vectors : index / runs;
    const int64_t input = (outputs_adjacent ? index / vectors : index % runs) * kLanes;
    Floats taps[kLanes * kTaps<Scheme>];
    read(filters, kTaps<Scheme>, (panel * vectors + vector) * kLanes, input, taps);
    char* to = packed + input / kDepth * row_bytes + vector * sizeof(Words);
    for (int k = 0; k < kLanes; k += kDepth, to += row_bytes) {
      Floats first[kPoints<Scheme>], second[kPoints<Scheme>];
      both_ways<Scheme::filter>(taps + k * kTaps<Scheme>, first);
      both_ways<Scheme::filter>(taps + (k + kDepth - 1) * kTaps<Scheme>, second);
#pragma GCC unroll 16
      for (int i = 0; i < kPoints<Scheme>; ++i) {
        store_unaligned(to + i * stride, interleaved(first[i], second[i]));
      }
    }
  }
}

}  // namespace
}  // namespace dvdp
