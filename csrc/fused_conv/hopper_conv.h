// One call of the fused convolution for Hopper GPUs. ops/fused_conv defines it.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

struct __half;
struct __nv_bfloat16;

namespace dvdp::hopper {

constexpr int kMostChunks = 80, kMostTaps = 400;
constexpr int kHaloWidth = 10;
constexpr int kRowBytes = 128;  // of 64 channels

// 64 channels of one source. They are brought to shared memory once, and serve several taps.
struct Chunk {
  uint16_t source : 2, row_phase : 1, column_phase : 1, normalised : 1, bordered : 1;
  uint16_t channel;  // in the source
  uint16_t column;   // in the sources' concatenation
  uint16_t first_tap;
};

// One product: a chunk, shifted by up to two pixels, times 64 columns of a matrix.
struct Tap {
  uint16_t shift;  // in the halo, in units of 16 bytes
  uint16_t column;
  uint8_t position, matrix;
};

struct Norm {
  const double* moments[2];  // of the first two sources
  const float *weight, *bias, *scale, *shift;
  const int64_t* dropout_seed;
  float* statistics;  // each channel's mean and inverse deviation, for a backward pass
  int64_t scale_stride, shift_stride;
  double share;  // of one value in its group
  int channels, group_size;
  uint32_t drop_below;
  float eps, keep_gain;
  bool silu;
};

struct Conv {
  CUtensorMap matrices[2];
  const void* sources[4];
  int source_channels[4];
  Norm norm;
  const float* bias;
  const void* residual;
  void* out;
  double* out_moments;
  // Sides are those of the smaller of input and output. The other has `step` times as many.
  int samples, height, width, out_channels, in_step, out_step;
  int strips_across, strips_per_sample, channel_tiles, tiles, splits;
  int chunk_count;
  Chunk chunks[kMostChunks + 1];
  Tap taps[kMostTaps];
};

struct Launch {
  int rows, strips;  // a tile has this many strips, of this many rows of 8 pixels
  int blocks;
  bool overlap;  // may start, and read its matrices, before the previous kernel has ended
  cudaStream_t stream;
};

template <class Element>
cudaError_t launch(const Conv& conv, const Launch& how);

}  // namespace dvdp::hopper
