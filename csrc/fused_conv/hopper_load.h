// The warp group that fills the halos, and normalises them in place.
#pragma once

#include "hopper_tile.h"

namespace dvdp::hopper {

// Moments are a sum and a sum of squares for every four channels. A group may span both sources.
DVDP_DEVICE float2 affine_of(const Conv& conv, int64_t sample, int channel, bool record) {
  const Norm& norm = conv.norm;
  const float weight = __ldcg(norm.weight + channel), bias = __ldcg(norm.bias + channel);
  const float factor =
      norm.scale ? 1 + __ldcg(norm.scale + sample * norm.scale_stride + channel) : 1;
  const float shift = norm.shift ? __ldcg(norm.shift + sample * norm.shift_stride + channel) : 0;
  const int own = conv.source_channels[0] / 4, quads = norm.group_size / 4;
  const int first = channel / norm.group_size * quads, end = first + quads;
  const auto* ones = reinterpret_cast<const double2*>(norm.moments[0]) + sample * own;
  const auto* others = reinterpret_cast<const double2*>(norm.moments[1]) +
                       sample * (conv.source_channels[1] / 4) - own;
  double sum = 0, squares = 0;
  for (int start = first; start < end; start += 4) {
    double2 found[4];
#pragma unroll
    for (int i = 0, quad = start; i < 4; ++i, ++quad) {
      found[i] = quad < end ? __ldcg((quad < own ? ones : others) + quad) : double2{};
    }
#pragma unroll
    for (const double2& moments : found) sum += moments.x, squares += moments.y;
  }
  const double mean = sum * norm.share;
  const float variance = squares * norm.share - mean * mean;
  const float inverse = rsqrtf((variance < 0 ? 0 : variance) + norm.eps);
  if (record) {
    float* place = norm.statistics + 2 * sample * norm.channels + channel;
    place[0] = mean, place[norm.channels] = inverse;
  }
  const float gain = inverse * weight * factor, half = norm.silu ? 0.5f : 1;
  return {half * gain, half * (bias * factor + shift - float(mean) * gain)};
}

// Calls `visit(offset in the halo, row, column, inside the image)` for this thread's pixels.
template <class Layout, class Visit>
DVDP_DEVICE void each_pixel(const Conv& conv, Chunk chunk, const Strip& strip, int index,
                            Visit visit) {
  const int piece = threadIdx.x % 8, first = threadIdx.x % kGroup / 8;
  const auto one = [&](int row, int column) {
    const int place = (row * Layout::kStrips + index) * kHaloWidth + column;
    const bool inside = uint32_t(strip.top + row - 1) < uint32_t(conv.height) &&
                        uint32_t(strip.left + column - 1) < uint32_t(conv.width);
    visit(place * kRowBytes + (piece ^ place % 8) * 16, row, column, inside);
  };
#pragma unroll 4
  for (int row = 0; row < Layout::kRows; row += 2) one(1 + row + first / 8, 1 + first % 8);
  if (!chunk.bordered) return;
  one(first / 8 * (Layout::kRows + 1), 1 + first % 8);
#pragma unroll 1
  for (int row = first / 2; row < Layout::kRows + 2; row += 8) one(row, first % 2 * 9);
}

template <class Element, class Layout>
DVDP_DEVICE void copy_chunk(const Conv& conv, Chunk chunk, const Strip& strips, uint32_t halo) {
  const int channels = conv.source_channels[chunk.source], step = conv.in_step;
  const int channel = chunk.channel + threadIdx.x % 8 * 8;
  const int across = step * channels, down = step * conv.width * across;
  const auto* source = static_cast<const Element*>(conv.sources[chunk.source]);
#pragma unroll 1
  for (int index = 0; index < Layout::kStrips; ++index) {
    const Strip strip = strips.of(index);
    const Element* corner = source + (int64_t{strip.sample} * conv.height + strip.top - 1) * down +
                            ((strip.left - 1) * across + chunk.row_phase * down / 2 +
                             chunk.column_phase * channels + channel);
    each_pixel<Layout>(conv, chunk, strip, index, [&](int offset, int row, int column, bool in) {
      in &= channel < channels;
      copy_async(halo + offset, in ? corner + (row * down + column * across) : source, in);
    });
  }
}

// As in group_norm/reference.py. `position` has the salt added already.
DVDP_DEVICE float drop(const Norm& norm, float value, uint32_t position, uint32_t salt) {
  uint32_t bits = (position ^ position >> 16) * 0x21F0AAAD ^ salt;
  bits = (bits ^ bits >> 15) * 0x735A2D97;
  return bits >= norm.drop_below << 8 ? value * norm.keep_gain : 0;
}

template <class Element, bool Drops, class Layout>
DVDP_DEVICE void normalise_chunk(const Conv& conv, Chunk chunk, const Strip& strips, Layout& shared,
                                 int slot) {
  const Norm& norm = conv.norm;
  const int channels = conv.source_channels[chunk.source] - chunk.channel;
  const int thread = threadIdx.x % kGroup;
  const int64_t seed = Drops ? __ldcg(norm.dropout_seed) : 0;
#pragma unroll 1
  for (int index = thread / 64, own = thread % 64; index < Layout::kStrips; index += 2) {
    const Strip strip = strips.of(index);
    const bool record = norm.statistics && strip.top == 0 && strip.left == 0;
    shared.affine[slot][index][own] =
        own < channels ? affine_of(conv, strip.sample, chunk.column + own, record) : float2{};
  }
  const uint32_t salt = uint32_t(seed) * 0x61C88647 + uint32_t(seed >> 32) * 0x2545F491;
  sync_warp_group(threadIdx.x / kGroup);
  wait_for_copies();
#pragma unroll 1
  for (int index = 0; index < Layout::kStrips; ++index) {
    const Strip strip = strips.of(index);
    const uint32_t corner =
        (uint32_t(strip.sample) * conv.height + strip.top - 1) * conv.width + strip.left - 1;
    float4 affine[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      affine[i] = reinterpret_cast<float4*>(shared.affine[slot][index])[thread % 8 * 4 + i];
    }
    each_pixel<Layout>(conv, chunk, strip, index, [&](int offset, int row, int column, bool in) {
      uint4& place = *reinterpret_cast<uint4*>(shared.halos[slot] + offset);
      const uint4 before = place;
      const uint32_t position = (corner + row * conv.width + column) * norm.channels +
                                (chunk.column + thread % 8 * 8 + salt);
      uint32_t pairs[4] = {before.x, before.y, before.z, before.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 x = widen<Element>(pairs[i]);
        float low = x.x * affine[i].x + affine[i].y, high = x.y * affine[i].z + affine[i].w;
        if (norm.silu) low = silu_of_twice(low), high = silu_of_twice(high);
        if (Drops) {
          low = drop(norm, low, position + 2 * i, salt);
          high = drop(norm, high, position + 2 * i + 1, salt);
        }
        pairs[i] = narrow<Element>(low, high);
      }
      if (in) place = {pairs[0], pairs[1], pairs[2], pairs[3]};  // The padding stays zero.
    });
  }
}

template <class Element, class Layout>
DVDP_DEVICE void load(const Conv& conv, Layout& shared) {
  const Share share(conv);
  Ring<kHalos> halo;
  for (int tile = share.first_tile; tile < conv.tiles; tile += share.tile_step) {
    const Strip strips = Strip::find<Layout>(conv, tile);
    for (int index = share.first_chunk; index < share.end_chunk; ++index, halo.advance()) {
      const Chunk chunk = conv.chunks[index];
      const uint32_t ready = address(&shared.halo_ready[halo.slot]);
      barrier_wait(address(&shared.halo_free[halo.slot]), halo.lap ^ 1);
      wait_for_previous_kernel();
      copy_chunk<Element, Layout>(conv, chunk, strips, address(shared.halos[halo.slot]));
      if (chunk.normalised) {
        if (conv.norm.dropout_seed) {
          normalise_chunk<Element, true>(conv, chunk, strips, shared, halo.slot);
        } else {
          normalise_chunk<Element, false>(conv, chunk, strips, shared, halo.slot);
        }
        publish_to_async_units();
        barrier_arrive(ready);
      } else {
        barrier_arrive_after_copies(ready);
      }
    }
  }
  wait_for_copies();
}

}  // namespace dvdp::hopper
