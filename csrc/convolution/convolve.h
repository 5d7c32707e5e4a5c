// The convolution of a block of tiles: their points, each point's product, and the results.
#pragma once

#include "pack.h"

namespace dvdp {
namespace {

template <class Scheme>
void convolve(const ConvCall& shared, Range tiles, Range panels, char* room) {
  constexpr int kReads = Scheme::data.columns, kWrites = Scheme::result.rows;
  const ConvCall call = shared;
  const int64_t count = tiles.size(), inputs = call.x.channels,
                row_bytes = inputs * sizeof(Element);
  const int64_t width = panel_width(call.y.channels), vectors = width / kLanes;
  const PointStrides strides{point_bytes(count * row_bytes), point_bytes(width * row_bytes),
                             point_bytes(count * width * sizeof(float))};
  Floats* const sums = reinterpret_cast<Floats*>(room + kPoints<Scheme> * strides.left);
  char* const own_panel = room + kPoints<Scheme> * (strides.left + strides.sums);
  const Tile first(call, tiles.begin);

  // A pixel is its own point.
  constexpr bool kInPlace = kReads == 1;
  const char* const left =
      kInPlace ? static_cast<char*>(call.x.data) + tiles.begin * row_bytes : room;
  Tile tile = first;
  for (int64_t t = 0; t < count && !kInPlace; ++t, tile.advance(call)) {
    const Window<kReads> window(call.x, tile, Scheme::step, Scheme::lead);
    for (int64_t c = 0; c < inputs; c += kLanes) {
      Floats pixels[kReads * kReads], points[kPoints<Scheme>];
      window.read(c, pixels);
      if (c * kElementBytes % 64 == 0) window.prefetch(c + Scheme::step * inputs);
      both_ways<Scheme::data>(pixels, points);
#pragma GCC unroll 36
      for (int i = 0; i < kPoints<Scheme>; ++i) {
        store_lanes(reinterpret_cast<Element*>(room + i * strides.left) + t * inputs + c,
                    points[i]);
      }
    }
  }

  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    Product product{left, own_panel, sums, count, inputs / kDepth, row_bytes};
    if (call.packed) {
      product.panel =
          static_cast<const char*>(call.packed) + panel * kPoints<Scheme> * strides.panel;
    } else {
      pack<Scheme>(call.filters, panel, own_panel);
      // The next panel's filters come from main memory while this one's are multiplied.
      if (const int64_t* steps = call.filters.strides; steps[0] > steps[1]) {
        product.ahead_bytes = width * steps[0] * (call.filters.stored == kFloat32 ? 4 : 2);
        product.ahead = static_cast<char*>(call.filters.data) + (panel + 1) * product.ahead_bytes;
      }
    }
    multiply<false>(product, vectors, kPoints<Scheme>, strides);
    tile = first;
    for (int64_t t = 0; t < count; ++t, tile.advance(call)) {
      const Window<kWrites> window(call.y, tile, kWrites, 0);
      for (int64_t v = 0; v < vectors; ++v) {
        Floats points[kPoints<Scheme>], pixels[kWrites * kWrites];
#pragma GCC unroll 36
        for (int i = 0; i < kPoints<Scheme>; ++i) {
          points[i] = sums[i * (strides.sums / sizeof(Floats)) + t * vectors + v];
        }
        both_ways<Scheme::result>(points, pixels);
        const int64_t c = panel * width + v * kLanes;
        window.write(c, pixels, call.bias ? load_lanes(call.bias + c) : Floats{});
        if (c * kElementBytes % 64 == 0) window.prefetch(c + width);
      }
    }
  }
}

}  // namespace
}  // namespace dvdp
