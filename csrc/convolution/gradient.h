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
#pragma GCC unroll 16
      for (int i = 0; i < kEdge * kEdge; ++i) {
        store_unaligned(to + i * stride, interleaved(points[0][i], points[kDepth - 1][i]));
      }
    }
  }
}

// Turns the sums of kGradientRows outputs by one panel of inputs into their taps.
template <class Scheme, class Target>
void write_taps(const Floats* sums, int64_t stride, int64_t vectors, Target* to, int64_t inputs,
                bool add) {
  for (int64_t row = 0; row < kGradientRows; ++row, to += kTaps<Scheme> * inputs) {
    for (int64_t v = 0; v < vectors; ++v, ++sums) {
      Floats points[kPoints<Scheme>], taps[kTaps<Scheme>];
#pragma GCC unroll 16
      for (int i = 0; i < kPoints<Scheme>; ++i) points[i] = sums[i * stride];
      both_ways<Scheme::filter, true>(points, taps);
#pragma GCC unroll 9
      for (int i = 0; i < kTaps<Scheme>; ++i) {
        Target* const at = to + i * inputs + v * kLanes;
        __builtin_prefetch(at + kGradientRows * kTaps<Scheme> * inputs, 0, 2);
        store_lanes(at, add ? taps[i] + load_lanes(at) : taps[i]);
      }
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
        const auto write = [&](auto* target) {
          target += (first + row) * kTaps<Scheme> * inputs + input;
          write_taps<Scheme>(sums, strides.sums / sizeof(Floats), vectors, target, inputs, add);
        };
        call.filters.is_float ? write(static_cast<float*>(call.filters.data))
                              : write(static_cast<BFloat16*>(call.filters.data));
      }
    }
  }
}

void add_up(const float* parts, int64_t part_count, int64_t count, Range stretch,
            const Filters& filters) {
  for (int64_t i = stretch.begin; i < stretch.end; i += kLanes) {
    Floats sum{};
    for (int64_t part = 0; part < part_count; ++part) sum += load_lanes(parts + part * count + i);
    filters.is_float ? store_lanes(static_cast<float*>(filters.data) + i, sum)
                     : store_lanes(static_cast<BFloat16*>(filters.data) + i, sum);
  }
}

}  // namespace
}  // namespace dvdp
