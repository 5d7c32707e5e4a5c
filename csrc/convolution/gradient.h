// The filters' gradient, by the transpose of their scheme, with the sums running over the tiles:
//
//   filterᵀ · ((resultᵀ · results' gradient) ⊙ (data · pixels))
#pragma once

#include "tiles.h"

namespace dvdp {
namespace {

// One panel of channels, in the layout [point][tile / kDepth][channel in the panel].
template <const Matrix& M, bool Transposed>
void transform_panel(const ConvCall& call, const Images& images, int step, int lead, Range tiles,
                     Range channels, char* to, int64_t stride) {
  constexpr int kSide = Transposed ? M.rows : M.columns, kEdge = Transposed ? M.columns : M.rows;
  Tile tile(call, tiles.begin);
  for (int64_t t = tiles.begin; t < tiles.end; t += kDepth) {
    Window<kSide> windows[kDepth];
    for (int d = 0; d < kDepth && t + d < tiles.end; ++d, tile.advance(call)) {
      windows[d] = Window<kSide>(images, tile, step, lead);
    }
    for (int64_t c = channels.begin; c < channels.end; c += kLanes, to += sizeof(Words)) {
      Floats pixels[kSide * kSide], points[kDepth][kEdge * kEdge];
#pragma GCC unroll 2
      for (int d = 0; d < kDepth; ++d) {
        windows[d].read(c, pixels);
        both_ways<M, Transposed>(pixels, points[d]);
      }
#pragma GCC unroll 36
      for (int i = 0; i < kEdge * kEdge; ++i) {
        store_unaligned(to + i * stride, interleaved(points[0][i], points[kDepth - 1][i]));
      }
    }
  }
}

// Writes the taps of kLanes inputs of one output. `per_tap` is 1 if the taps lie between them.
template <int Taps, class Target>
DVDP_INLINE void store_taps(Target* to, int64_t per_tap, const Floats* taps) {
  Floats mixed[Taps];
  if (Taps > 1 && per_tap == 1) {
    float run[Taps * kLanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 9
      for (int i = 0; i < Taps; ++i) run[lane * Taps + i] = taps[i][lane];
    }
    memcpy(mixed, run, sizeof run);
    taps = mixed, per_tap = kLanes;
  }
#pragma GCC unroll 9
  for (int i = 0; i < Taps; ++i) store_lanes(to + i * per_tap, taps[i]);
}

// Turns the sums of kGradientRows outputs by one panel of inputs into their taps. Only
// channels-last filters can be added to.
template <class Scheme, class Target>
void write_taps(const Floats* sums, int64_t stride, int64_t vectors, Target* to,
                const int64_t* strides, bool add) {
  const int64_t per_output = strides[0], per_input = strides[1], per_tap = strides[2];
  for (int64_t row = 0; row < kGradientRows; ++row, to += per_output) {
    for (int64_t v = 0; v < vectors; ++v, ++sums) {
      Floats points[kPoints<Scheme>], taps[kTaps<Scheme>];
#pragma GCC unroll 36
      for (int i = 0; i < kPoints<Scheme>; ++i) points[i] = sums[i * stride];
      both_ways<Scheme::filter, true>(points, taps);
      Target* const at = to + v * kLanes * per_input;
#pragma GCC unroll 9
      for (int i = 0; i < kTaps<Scheme>; ++i) {
        __builtin_prefetch(at + i * (per_tap == 1 ? kLanes : per_tap) + kGradientRows * per_output,
                           0, 2);
        if (add) taps[i] += load_lanes(at + i * per_tap);
      }
      store_taps<kTaps<Scheme>>(at, per_tap, taps);
    }
  }
}

template <class Scheme>
void gradient(const ConvCall& shared, Range tiles, Range x_panels, Range y_panels, bool add,
              char* room) {
  const ConvCall call = shared;
  const int64_t inputs = call.x.channels, depth = (tiles.size() + kDepth - 1) / kDepth;
  const int64_t x_width = panel_width(inputs), y_width = panel_width(call.y.channels);
  const int64_t vectors = x_width / kLanes;
  const PointStrides strides{point_bytes(depth * y_width * 4), point_bytes(depth * x_width * 4),
                             point_bytes(kGradientRows * x_width * sizeof(float))};
  Floats* const sums = reinterpret_cast<Floats*>(room + kPoints<Scheme> * strides.left);
  char* const x_points = room + kPoints<Scheme> * (strides.left + strides.sums);
  const Range own{x_panels.begin * x_width, x_panels.end * x_width};
  const auto x_panel = [&](int64_t input) {
    return x_points + (input - own.begin) / x_width * kPoints<Scheme> * strides.panel;
  };

  for (int64_t input = own.begin; input < own.end; input += x_width) {
    transform_panel<Scheme::data, false>(call, call.x, Scheme::step, Scheme::lead, tiles,
                                         {input, input + x_width}, x_panel(input), strides.panel);
  }
  for (int64_t first = y_panels.begin * y_width; first < y_panels.end * y_width; first += y_width) {
    transform_panel<Scheme::result, true>(call, call.y, Scheme::result.rows, 0, tiles,
                                          {first, first + y_width}, room, strides.left);
    for (int64_t input = own.begin; input < own.end; input += x_width) {
      for (int64_t row = 0; row < y_width; row += kGradientRows) {
        multiply<true>({room + row * 4, x_panel(input), sums, kGradientRows, depth, y_width * 4},
                       vectors, kPoints<Scheme>, strides);
        with_values(call.filters, [&](auto* target) {
          const int64_t* const steps = call.filters.strides;
          target += (first + row) * steps[0] + input * steps[1];
          write_taps<Scheme>(sums, strides.sums / sizeof(Floats), vectors, target, steps, add);
        });
      }
    }
  }
}

void add_up(const float* parts, int64_t part_count, int64_t count, int64_t output,
            const Filters& filters) {
  const auto [per_output, per_input, per_tap] = filters.strides;
  const int64_t inputs = filters.inputs, tap_count = per_output / inputs;
  for (int64_t input = 0; input < inputs; input += kLanes) {
    Floats taps[kMostTaps] = {};
    for (int64_t part = 0; part < part_count; ++part) {
      const float* const from = parts + part * count + output * per_output + input;
      for (int64_t i = 0; i < tap_count; ++i) taps[i] += load_lanes(from + i * inputs);
    }
    const int64_t at = output * per_output + input * per_input, step = per_tap;
    with_values(filters, [&](auto* to) {
      tap_count == 1 ? store_taps<1>(to + at, step, taps)
                     : store_taps<kMostTaps>(to + at, step, taps);
    });
  }
}

}  // namespace
}  // namespace dvdp
