// How the fused convolution's work is cut up, and what a thread block keeps in shared memory.
//
// A strip is 8 pixels wide and lies in one sample. A tile is a few strips times 128 output
// channels. Its halo holds one chunk of those strips with a border of one pixel, a row of all the
// strips at a time. Rows of 8 pixels are then evenly spaced, and a tap is only another address.
#pragma once

#include "hopper_conv.h"
#include "hopper_instructions.h"

namespace dvdp::hopper {

constexpr int kGroup = 128;  // threads that multiply, or load, together
constexpr int kThreads = 3 * kGroup;
constexpr int kBarrierBytes = 8;
constexpr int kLeadCycles = 2500;  // of one multiplying group over the other: about one store
constexpr int kHalos = 3;
constexpr int kMatrixBytes = 64 * kRowBytes;

template <int Rows, int Strips>
struct alignas(1024) Shared {
  static constexpr int kRows = Rows, kStrips = Strips, kRuns = Rows * Strips;
  static constexpr int kHaloBytes =
      ((Rows + 2) * Strips * kHaloWidth * kRowBytes + 1023) / 1024 * 1024;
  static constexpr int kRoom = (225 * 1024 - kHalos * (kHaloBytes + Strips * 512)) / 2;
  static constexpr int kStages = kRoom / kMatrixBytes < 9 ? kRoom / kMatrixBytes : 9;
  // A block that shares its tile with others passes them its sums in place of the matrices.
  static constexpr bool kSplits = kRuns * kGroup * sizeof(float4) <= kStages * kMatrixBytes;

  uint8_t matrices[2][kStages][kMatrixBytes];
  uint8_t halos[kHalos][kHaloBytes];
  float2 affine[kHalos][Strips][64];  // the normalisation, as a gain and an offset
  uint64_t matrix_ready[2][kStages], halo_ready[kHalos], halo_free[kHalos];
};

// A matrix of 128-byte rows, whose 16-byte pieces are swizzled by their address. Each run of
// 8 rows is contiguous, and `run_stride` bytes from the next. `start` is in units of 16 bytes.
DVDP_DEVICE uint64_t describe(uint32_t start, uint32_t run_stride) {
  return uint64_t{1} << 62 | uint64_t{run_stride / 16} << 32 | start;
}

// A place in a ring of buffers, and the parity of the lap.
template <int Size>
struct Ring {
  uint32_t slot = 0, lap = 0;

  DVDP_DEVICE void advance() {
    if (++slot == Size) slot = 0, lap ^= 1;
  }
};

// The tiles of this block, and its share of their chunks.
struct Share {
  int rank, first_tile, tile_step, first_chunk, end_chunk, first_tap, end_tap;

  DVDP_DEVICE explicit Share(const Conv& conv)
      : rank(blockIdx.x),
        first_tile(blockIdx.y),
        tile_step(gridDim.y),
        first_chunk(rank * conv.chunk_count / conv.splits),
        end_chunk((rank + 1) * conv.chunk_count / conv.splits),
        first_tap(conv.chunks[first_chunk].first_tap),
        end_tap(conv.chunks[end_chunk].first_tap) {}
};

// Each lane finds one of a tile's strips, and `of` shares it with the warp.
struct Strip {
  int sample, top, left;  // a strip past the last sample lies below the image

  template <class Layout>
  DVDP_DEVICE static Strip find(const Conv& conv, uint32_t tile) {
    const uint32_t index =
        tile / conv.channel_tiles * Layout::kStrips + threadIdx.x % Layout::kStrips;
    const uint32_t sample = index / conv.strips_per_sample, place = index % conv.strips_per_sample;
    if (sample >= conv.samples) return {conv.samples - 1, conv.height + 1, 0};
    return {int(sample), int(place / conv.strips_across) * Layout::kRows,
            int(place % conv.strips_across) * 8};
  }

  DVDP_DEVICE Strip of(int strip) const {
    return {__shfl_sync(~0u, sample, strip), __shfl_sync(~0u, top, strip),
            __shfl_sync(~0u, left, strip)};
  }
};

// A tile's first output channel, and which pixel of each 2×2 block it makes when it enlarges.
struct Outputs {
  int channel, down, right;

  DVDP_DEVICE Outputs(const Conv& conv, uint32_t tile) {
    const int index = tile % conv.channel_tiles, bit = conv.out_step - 1;
    channel = (index >> 2 * bit) * 128, down = index >> 1 & bit, right = index & bit;
  }
};

}  // namespace dvdp::hopper
