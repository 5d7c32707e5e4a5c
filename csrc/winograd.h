// The 3×3 convolution of channels-last images by Winograd's F(2×2, 3×3): each 2×2 tile of the
// result takes 16 products for a pair of channels, where the direct sum takes 36.
#pragma once

#include <cstdint>

namespace dvdp {

constexpr int kPoints = 16;

// Sides are even, and channels are multiples of 16.
struct ConvCall {
  int64_t samples, height, width, inputs, outputs;
  const void *x, *packed;
  void* y;

  int64_t tiles() const { return samples * (height / 2) * (width / 2); }
};

// float32 or bfloat16 values, with the strides of (output, input, row, column).
struct Filters {
  const void* data;
  bool is_float;
  int64_t inputs, outputs, strides[4];
};

// Output channels are worked on in panels, and tiles in blocks.
struct Winograd {
  int64_t element_size;
  int64_t (*panel_width)(int64_t outputs);
  void (*pack)(const Filters& filters, int64_t panel, void* packed);
  // The panels from `first_panel` to `last_panel` of `count` tiles, in this much scratch memory.
  void (*convolve)(const ConvCall& call, int64_t first_tile, int64_t count, int64_t first_panel,
                   int64_t last_panel, void* room);
};

// From one point's values to the next's. The extra line keeps the 16 in different cache sets.
constexpr int64_t point_bytes(int64_t tiles, int64_t row_bytes) {
  return (tiles * row_bytes + 63) / 128 * 128 + 64;
}

extern const Winograd winograd_avx2, winograd_avx512, winograd_avx512bf16;

}  // namespace dvdp
