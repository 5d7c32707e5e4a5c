// Convolutions of channels-last images by the schemes of schemes.h, and their gradients.
// Channels are multiples of 16. They are worked on in panels, and tiles in blocks.
#pragma once

#include <algorithm>
#include <cstdint>

namespace dvdp {

struct Images {
  void* data;
  int64_t height, width, channels;
};

enum Stored { kFloat32, kBFloat16, kFloat16 };

// With the strides of (output, input, tap). Either channel stride is 1, or the taps are dense
// together with one kind of channel.
struct Filters {
  void* data;
  int stored;
  int64_t outputs, inputs, strides[3];
};

struct ConvCall {
  Images x, y;  // for the filters' gradient, y is the result's gradient
  int64_t tile_rows, tile_columns;
  const void* packed;  // if null, each panel of `filters` is packed just before its use
  Filters filters;
  const float* bias;
};

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Range share(int64_t index, int64_t shares) const {
    return {begin + size() * index / shares, begin + size() * (index + 1) / shares};
  }
  // Calls `use(run, part)` for each run of `length` that the range meets, with its part of that
  // run.
  template <class Use>
  void by_runs_of(int64_t length, Use use) const {
    for (int64_t at = begin; at < end; at = (at / length + 1) * length) {
      use(at / length, Range{at % length, std::min(length, end - at / length * length)});
    }
  }
};

// From one point's values to the next's. The extra line keeps the points in different cache sets.
constexpr int64_t point_bytes(int64_t bytes) { return (bytes + 63) / 128 * 128 + 64; }

// The rows of the filters' gradient that are summed at a time.
constexpr int64_t kGradientRows = 16;

struct SchemeKernels {
  int64_t points, taps, tile_side;
  void (*pack)(const Filters& filters, int64_t panel, char* packed);
  // Needs room for the tiles' points and one panel's sums, and for its filters if it packs them.
  void (*convolve)(const ConvCall& call, Range tiles, Range panels, char* room);
  // Writes, or adds to, these panels of `call.filters`. Needs room for
  // the points of those of x and of one panel of y, and for the sums of kGradientRows by one panel.
  void (*gradient)(const ConvCall& call, Range tiles, Range x_panels, Range y_panels, bool add,
                   char* room);
};

// (sample, token, head, depth) values, whose last two axes are dense.
struct Tokens {
  void* data;
  int64_t count, per_sample, per_token;
};

struct AttentionCall {
  Tokens queries, keys, values, out;
  int64_t heads, depth;
};

// The queries, and the keys, that are worked on at a time.
constexpr int64_t kQueryBlock = 64, kKeyBlock = 96;

struct MatrixKernels {
  int64_t element_size;
  int64_t (*panel_width)(int64_t channels);
  // In the order of schemes.h. The adjoints have no `gradient`.
  SchemeKernels schemes[7];
  // Adds up channels-last arrays of `count` values into one output's filters.
  void (*add_up)(const float* parts, int64_t part_count, int64_t count, int64_t output,
                 const Filters& filters);
  int64_t (*attention_bytes)(const AttentionCall& call);
  // Needs that much room.
  void (*attend)(const AttentionCall& call, int64_t sample, int64_t head, Range queries,
                 char* room);
};

extern const MatrixKernels convolution_avx2, convolution_avx512, convolution_avx512bf16;

}  // namespace dvdp
