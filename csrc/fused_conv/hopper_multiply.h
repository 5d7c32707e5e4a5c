// The warp groups that multiply. Each makes 64 of a tile's channels, and stores them.
//
// The channels are the product's rows, and the pixels its columns. A thread's sums are two
// adjacent channels of two adjacent pixels in each run of 8.
#pragma once

#include "hopper_tile.h"

namespace dvdp::hopper {

// Streams the matrices of this block's taps through a ring. Each warp asks for its own 16 rows.
template <class Layout>
class MatrixStream {
 public:
  DVDP_DEVICE MatrixStream(const Conv& conv, const Share& share, Layout& shared, int group)
      : rows_(uniform(address(shared.matrices[group]) + threadIdx.x / 32 % 4 * kWarpBytes)),
        ready_(uniform(address(shared.matrix_ready[group]))),
        warp_(uniform(threadIdx.x / 32)),
        tile_(share.first_tile) {
    enter_tile(conv, share);
  }

  DVDP_DEVICE void fetch(const Conv& conv, const Share& share, uint32_t slot) {
    if (tap_ == share.end_tap) return;
    const Tap& tap = conv.taps[tap_];
    if (elected()) {
      copy_box(rows_ + slot * kMatrixBytes, &conv.matrices[tap.matrix], tap.column,
               tap.position - shift_, pair_, kWarpBytes, ready_ + slot * kBarrierBytes);
    }
    if (++tap_ == share.end_tap && (tile_ += share.tile_step) < conv.tiles) enter_tile(conv, share);
  }

 private:
  static constexpr int kWarpBytes = kMatrixBytes / 4;

  DVDP_DEVICE void enter_tile(const Conv& conv, const Share& share) {
    const Outputs outputs(conv, tile_);
    tap_ = share.first_tap;
    pair_ = outputs.channel / 2 + warp_ * 8, shift_ = 4 * outputs.down + outputs.right;
  }

  uint32_t rows_, ready_;
  int warp_, tile_, tap_, pair_, shift_;
};

// Where this thread's values of one strip lie in the output.
struct Places {
  int64_t first;
  int down, across, rows, columns;

  DVDP_DEVICE static int channel(const Outputs& outputs) {
    return outputs.channel + threadIdx.x / 4 * 2;
  }

  DVDP_DEVICE Places(const Conv& conv, const Outputs& outputs, const Strip& strip) {
    const int left = strip.left + threadIdx.x % 4 * 2, channels = conv.out_channels;
    across = conv.out_step * channels, down = conv.out_step * conv.width * across;
    first = (int64_t{strip.sample} * conv.height + strip.top) * down +
            (left * across + outputs.down * down / 2 + outputs.right * channels + channel(outputs));
    rows = conv.height - strip.top, columns = channel(outputs) < channels ? conv.width - left : 0;
  }

  DVDP_DEVICE bool has(int row, int column) const { return row < rows && column < columns; }

  template <class Pair, class Element>
  DVDP_DEVICE Pair* at(Element* image, int row, int column) const {
    return reinterpret_cast<Pair*>(image + first + (row * down + column * across));
  }
};

template <class Element, class Layout>
DVDP_DEVICE void start_from_residual(const Conv& conv, const Outputs& outputs, const Strip& strips,
                                     float (&sums)[4 * Layout::kRuns]) {
  const auto* residual = static_cast<const Element*>(conv.residual);
  uint32_t pairs[Layout::kRuns][2];
#pragma unroll
  for (int index = 0; index < Layout::kStrips; ++index) {
    const Places places(conv, outputs, strips.of(index));
#pragma unroll
    for (int i = 0; i < 2 * Layout::kRows; ++i) {
      const int row = i / 2, column = i % 2;
      pairs[row * Layout::kStrips + index][column] =
          places.has(row, column) ? __ldcg(places.at<const uint32_t>(residual, row, column)) : 0;
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * Layout::kRuns; ++i) {
    const float2 pair = widen<Element>(pairs[i / 2][i % 2]);
    sums[i / 2 * 4 + i % 2] = pair.x, sums[i / 2 * 4 + i % 2 + 2] = pair.y;
  }
}

// Adds up the cluster's sums in a fixed order. Returns the runs that this block is left with.
template <class Layout>
DVDP_DEVICE uint32_t gather(const Conv& conv, int rank, Layout& shared,
                            float (&sums)[4 * Layout::kRuns]) {
  const int group = threadIdx.x / kGroup;
  auto* passed = reinterpret_cast<float4*>(shared.matrices[group]) + threadIdx.x % kGroup;
  sync_warp_group(group);
#pragma unroll
  for (int run = 0; run < Layout::kRuns; ++run) {
    passed[run * kGroup] = {sums[4 * run], sums[4 * run + 1], sums[4 * run + 2], sums[4 * run + 3]};
  }
  cluster_arrive();
  uint32_t runs = 0;
  for (int run = rank; run < Layout::kRuns; run += conv.splits) runs |= 1 << run;
  cluster_wait();
#pragma unroll
  for (int run = 0; run < Layout::kRuns; ++run) {
    if (!(runs >> run & 1)) continue;
    float4 parts[8], total = {};
#pragma unroll
    for (int from = 0; from < 8; ++from) {
      parts[from] = {};
      if (from < conv.splits) parts[from] = load_from_block(address(passed + run * kGroup), from);
    }
#pragma unroll
    for (const float4& part : parts) {
      total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    sums[4 * run] = total.x, sums[4 * run + 1] = total.y;
    sums[4 * run + 2] = total.z, sums[4 * run + 3] = total.w;
  }
  cluster_arrive();
  return runs;
}

// Float32 terms add up in float64 all but exactly, so the order of the additions does not show.
DVDP_DEVICE void add_moments(const Conv& conv, int64_t sample, int channel, float sum,
                             float squares) {
  const bool odd = threadIdx.x % 2;
  float total = (odd ? squares : sum) + __shfl_xor_sync(~0u, odd ? sum : squares, 1);
  total += __shfl_xor_sync(~0u, total, 2);
  total += __shfl_xor_sync(~0u, total, 4);
  if (threadIdx.x % 8 < 2 && channel < conv.out_channels && total != 0) {
    atomicAdd(conv.out_moments + (sample * conv.out_channels + channel) / 2 + odd, double{total});
  }
}

template <class Element, class Layout>
DVDP_DEVICE void store(const Conv& conv, const Outputs& outputs, const Strip& strips, float2 bias,
                       uint32_t runs, const float (&sums)[4 * Layout::kRuns]) {
  float sum = 0, squares = 0;
#pragma unroll
  for (int index = 0; index < Layout::kStrips; ++index) {
    const Strip strip = strips.of(index);
    const Places places(conv, outputs, strip);
#pragma unroll
    for (int i = 0; i < 2 * Layout::kRows; ++i) {
      const int row = i / 2, column = i % 2, run = row * Layout::kStrips + index;
      if (places.has(row, column) && runs >> run & 1) {
        const float low = sums[4 * run + column] + bias.x;
        const float high = sums[4 * run + column + 2] + bias.y;
        *places.at<uint32_t>(static_cast<Element*>(conv.out), row, column) =
            narrow<Element>(low, high);
        sum += low + high, squares += low * low + high * high;
      }
    }
    const bool last = index + 1 == Layout::kStrips;
    if (conv.out_moments && (last || strips.of(index + 1).sample != strip.sample)) {
      add_moments(conv, strip.sample, Places::channel(outputs), sum, squares);
      sum = squares = 0;
    }
  }
}

template <class Element, class Layout>
DVDP_DEVICE void multiply_tiles(const Conv& conv, Layout& shared) {
  const Share share(conv);
  const int group = uniform(threadIdx.x / kGroup);
  MatrixStream<Layout> stream(conv, share, shared, group);
#pragma unroll 1
  for (int slot = 0; slot < Layout::kStages; ++slot) stream.fetch(conv, share, slot);
  // The top bits of an address name the block, and are no part of a matrix's description.
  const uint32_t matrices = uniform(address(shared.matrices[group]) % (1 << 18) / 16);
  const uint32_t halos = uniform(address(shared.halos) % (1 << 18) / 16);
  const uint32_t matrix_ready = uniform(address(shared.matrix_ready[group]));
  const uint32_t halo_ready = uniform(address(shared.halo_ready));
  const uint32_t halo_free = uniform(address(shared.halo_free));
  // With one group behind, each has the tensor cores while the other stores.
  if (group == 1 && share.first_tile + share.tile_step < conv.tiles) {
    barrier_wait(halo_ready, 0);
    idle(kLeadCycles);
  }

  Ring<Layout::kStages> matrix;
  Ring<kHalos> halo;
  for (int tile = share.first_tile; tile < conv.tiles; tile += share.tile_step) {
    const Outputs outputs(conv, tile);
    const Strip strips = Strip::find<Layout>(conv, tile);
    float sums[4 * Layout::kRuns] = {};
    float2 bias = {};
    wait_for_previous_kernel();
    if (const int channel = Places::channel(outputs); conv.bias && channel < conv.out_channels) {
      bias = {__ldcg(conv.bias + channel), __ldcg(conv.bias + channel + 1)};
    }
    if (conv.residual && share.rank == 0) {
      start_from_residual<Element, Layout>(conv, outputs, strips, sums);
    }
    pin(sums);

    const uint32_t phase =
        halos + (outputs.down * Layout::kStrips * kHaloWidth + outputs.right) * kRowBytes / 16;
    int chunk = share.first_chunk, tap = share.first_tap;
    uint32_t used_matrix, used_halo;
    const auto start_product = [&] {
      const uint32_t a = matrices + matrix.slot * (kMatrixBytes / 16);
      const uint32_t b = phase + halo.slot * (Layout::kHaloBytes / 16) + conv.taps[tap++].shift;
      barrier_wait(matrix_ready + matrix.slot * kBarrierBytes, matrix.lap);
      begin_products();
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        multiply<Element>(sums, describe(a + 2 * part, 8 * kRowBytes),
                          describe(b + 2 * part, kHaloWidth * kRowBytes));
      }
      commit_products();
    };
    // What a product has read is given back once the next one is under way.
    const auto next_matrix = [&](bool give_back) {
      wait_for_products<1>();
      if (give_back) stream.fetch(conv, share, used_matrix);
      used_matrix = matrix.slot;
      matrix.advance();
    };
#pragma unroll 1
    do {
      const bool later = chunk != share.first_chunk;
      const int end_tap = conv.chunks[++chunk].first_tap;
      barrier_wait(halo_ready + halo.slot * kBarrierBytes, halo.lap);
      start_product();
      next_matrix(later);
      if (later && elected()) barrier_arrive(halo_free + used_halo * kBarrierBytes);
#pragma unroll 1
      while (tap < end_tap) start_product(), next_matrix(true);
      used_halo = halo.slot;
      halo.advance();
    } while (chunk < share.end_chunk);
    wait_for_products<0>();
    pin(sums);
    if (elected()) barrier_arrive(halo_free + used_halo * kBarrierBytes);
    stream.fetch(conv, share, used_matrix);

    uint32_t runs = ~0u;
    if constexpr (Layout::kSplits) {
      if (conv.splits > 1) runs = gather(conv, share.rank, shared, sums);
    }
    store<Element, Layout>(conv, outputs, strips, bias, runs, sums);
  }
  if (conv.splits > 1) cluster_wait();  // Others may still be reading this block's sums.
}

}  // namespace dvdp::hopper
