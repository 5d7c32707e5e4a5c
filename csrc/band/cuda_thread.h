// What one GPU thread does. It compiles for the host too, where the CPU module runs it over the
// whole grid: for float64, and so that its indexing is tested without a GPU.
#pragma once

#include <type_traits>

#include "block_math.h"
#include "cuda_memory.h"
#include "variant.h"

namespace dvdp {

constexpr uint32_t kWideTileBlocks = 1 << 19;

// Division of numbers under 2³¹ by a constant, as a multiplication and a shift.
struct Divider {
  uint32_t divisor, multiplier, shift = 0;

  explicit Divider(uint32_t by) : divisor(by) {
    while ((uint64_t(1) << shift) < by) ++shift;
    multiplier = uint32_t((((uint64_t(1) << shift) - by) << 32) / by + 1);
  }

  // Returns the remainder, and leaves the quotient in `value`.
  DVDP_INLINE uint32_t split(uint32_t& value) const {
    const uint32_t whole = value;
    value = (uint32_t(uint64_t(whole) * multiplier >> 32) + whole) >> shift;
    return whole - value * divisor;
  }
};

// Threads take tiles of blocks in the results' memory order.
struct Grid {
  uint32_t threads;
  Divider channel, column, row, sample_rows;

  Grid(const Call& call, uint32_t tile_columns, uint32_t tile_channels)
      : threads(call.block_count() / (tile_columns * tile_channels)),
        channel(call.blocks.channel / tile_channels),
        column(call.blocks.column / tile_columns),
        row(call.blocks.row),
        sample_rows(call.blocks.plane * call.blocks.row) {}
};

// Where a thread's first block is, and what every kind of tile derives from that.
template <Resampling Kind, class Real>
struct TileOrigin {
  const Call& call;
  Axes<uint32_t> at;
  uint32_t line, line_in_sample;  // its row, counted through all planes

  DVDP_INLINE TileOrigin(const Call& of, const Grid& grid, uint32_t thread, int columns,
                         bool sliced)
      : call(of) {
    at.channel = sliced ? grid.channel.split(thread) : 0;
    at.column = grid.column.split(thread) * columns;
    at.sample = line = thread;
    at.plane = line_in_sample = grid.sample_rows.split(at.sample);
    at.row = grid.row.split(at.plane);
  }

  DVDP_INLINE Weights<Real> gain(int slot) const {
    return weights<Kind, Real>(call, slot, at.sample);
  }

  DVDP_INLINE int64_t row_offset(int slot, int64_t side) const {
    const Axes<int64_t>& stride = call.image[slot].stride;
    if (call.even_rows) return line * (side * stride.row);
    return at.sample * stride.sample + at.plane * stride.plane + at.row * (side * stride.row);
  }

  DVDP_INLINE uint32_t noise_index(uint32_t column, uint32_t channel) const {
    const uint32_t pixel = line_in_sample * call.blocks.column + at.column;
    return (at.channel + channel) * call.blocks_per_channel() + pixel + column;
  }
};

// One block per thread, for any strides, alignment, depth and dtype.
template <Resampling KindOfTile, class Real>
struct StridedTile : TileOrigin<KindOfTile, Real> {
  static constexpr Resampling Kind = KindOfTile;
  static constexpr int kColumns = 1, kChannels = 1;
  using Lanes = Real;
  using Origin = TileOrigin<Kind, Real>;
  using Origin::at, Origin::call;

  DVDP_INLINE StridedTile(const Call& of, const Grid& grid, uint32_t thread)
      : Origin(of, grid, thread, 1, true) {}

  DVDP_INLINE Block<Real> draw() const {
    const uint32_t index = this->noise_index(0, 0);
    Block<float> z;
    draw_normals<1>(noise_stream(call.key, at.sample), &index, &z);
    return {{z.at[0], z.at[1], z.at[2], z.at[3]}};
  }

  DVDP_INLINE Block<Real> load(int slot) const { return load_pooled<1>(slot); }
  DVDP_INLINE Block<Real> load_x() const {
    // The common depths get loops that unroll, and so loads that overlap.
    if (Kind == Resampling::Same || call.levels == 0) return load_pooled<1>(X);
    return call.levels == 1 ? load_pooled<2>(X) : load_pooled<0>(X);
  }

  DVDP_INLINE Real load_coarse() const {
    Real value;
    with_typed_data<Real>(call.image[X], [&](auto* data) { value = widen(data[offset(X, 1)]); });
    return value;
  }

  DVDP_INLINE void store(int slot, const Block<Real>& block) const {
    store_squares(slot, block, 1);
  }
  DVDP_INLINE void store_spread(const Block<Real>& block) const {
    store_squares(Out, block, 1 << call.levels);
  }

  DVDP_INLINE void store_coarse(Real value) const {
    with_typed_data<Real>(call.image[Out],
                          [&](auto* data) { narrow(value, data[offset(Out, 1)]); });
  }

 private:
  DVDP_INLINE int64_t offset(int slot, int64_t side) const {
    const Axes<int64_t>& stride = call.image[slot].stride;
    return this->row_offset(slot, side) + at.column * (side * stride.column) +
           at.channel * stride.channel;
  }

  DVDP_INLINE void store_squares(int slot, const Block<Real>& block, int side) const {
    const Axes<int64_t>& stride = call.image[slot].stride;
    const int64_t corner = offset(slot, 2 * side);
    with_typed_data<Real>(call.image[slot], [&](auto* data) {
      for (int row = 0; row < side; ++row) {
        for (int column = 0; column < side; ++column) {
          DVDP_UNROLL
          for (int i = 0; i < 4; ++i) {
            narrow(block.at[i], data[corner + (row + i / 2 * side) * stride.row +
                                     (column + i % 2 * side) * stride.column]);
          }
        }
      }
    });
  }

  template <int Side>  // 0 for the call's own
  DVDP_INLINE Block<Real> load_pooled(int slot) const {
    const int side = Side ? Side : 1 << call.levels;
    const Axes<int64_t>& stride = call.image[slot].stride;
    const int64_t corner = offset(slot, 2 * side);
    Block<Real> block{};
    with_typed_data<Real>(call.image[slot], [&](auto* data) {
      for (int row = 0; row < side; ++row) {
        // A sum per row keeps the rounding error of deep pooling small.
        Block<Real> line{};
        for (int column = 0; column < side; ++column) {
          DVDP_UNROLL
          for (int i = 0; i < 4; ++i) {
            line.at[i] += widen(data[corner + (row + i / 2 * side) * stride.row +
                                     (column + i % 2 * side) * stride.column]);
          }
        }
        DVDP_UNROLL
        for (int i = 0; i < 4; ++i) block.at[i] += line.at[i];
      }
    });
    return block;
  }
};

// `Columns` neighbouring blocks with all their `Channels`, moved in aligned vectors.
template <Resampling KindOfTile, int Levels, int Columns, int Channels>
struct PackedTile : TileOrigin<KindOfTile, float> {
  static constexpr Resampling Kind = KindOfTile;
  static constexpr int kColumns = Columns, kChannels = Channels, kBlocks = Columns * Channels;
  using Lanes = Pack<kBlocks>;
  using Row = Run<2 * kBlocks>;
  using Origin = TileOrigin<Kind, float>;
  using Origin::at, Origin::call;

  static bool fits(const Call& call) {
    if (call.blocks.channel != Channels || call.blocks.column % Columns != 0) return false;
    for (int slot = 0; slot < ImageSlots; ++slot) {
      if (!call.has_image(slot)) continue;
      const Image& image = call.image[slot];
      const Axes<int64_t>& stride = image.stride;
      if (stride.column != Channels || (Channels > 1 && stride.channel != 1)) return false;
      const bool coarse = slot == X ? Kind == Resampling::Spread : Kind == Resampling::Halve;
      const int size = element_size(image.dtype);
      const uint64_t steps = (stride.sample | stride.plane | stride.row) * size;
      const int alignment = access_bytes((coarse ? 1 : 2) * kBlocks * size);
      if ((steps | reinterpret_cast<uintptr_t>(image.data)) % alignment != 0) return false;
    }
    return true;
  }

  DVDP_INLINE PackedTile(const Call& of, const Grid& grid, uint32_t thread)
      : Origin(of, grid, thread, Columns, false) {
    if constexpr (Kind == Resampling::Spread) {
      coarse_.load(call.image[X], offset(X, 1));
    } else if constexpr (Levels == 0 || Kind == Resampling::Adjoint) {
      fetch(X, early_[X]);
      DVDP_UNROLL
      for (int slot = Y; slot < kEarly; ++slot) {
        if (call.has_image(slot)) fetch(slot, early_[slot]);
      }
    }
  }

  DVDP_INLINE Block<Lanes> draw() const {
    uint32_t index[kBlocks];
    DVDP_UNROLL
    for (int i = 0; i < kBlocks; ++i) index[i] = this->noise_index(i / Channels, i % Channels);
    Block<float> drawn[kBlocks];
    draw_normals<kBlocks>(noise_stream(call.key, at.sample), index, drawn);
    Block<Lanes> z;
    DVDP_UNROLL
    for (int i = 0; i < 4; ++i) z.at[i] = Lanes::of([&](int lane) { return drawn[lane].at[i]; });
    return z;
  }

  DVDP_INLINE Block<Lanes> load(int slot) const {
    if (slot < kEarly) return blocks_of(slot, early_[slot]);
    Row rows[2];
    fetch(slot, rows);
    return blocks_of(slot, rows);
  }

  DVDP_INLINE Block<Lanes> load_x() const {
    if constexpr (Levels == 0) return blocks_of(X, early_[X]);
    constexpr int kSide = 1 << Levels;
    const Image& image = call.image[X];
    const int64_t corner = offset(X, 2 * kSide);
    Block<Lanes> block{};
    DVDP_UNROLL
    for (int half = 0; half < 2; ++half) {
      DVDP_NO_UNROLL
      for (int row = half * kSide; row < (half + 1) * kSide; row += kRowsAtOnce) {
        Row runs[kRowsAtOnce * kSide];
        DVDP_UNROLL
        for (int i = 0; i < kRowsAtOnce * kSide; ++i) {
          runs[i].load(image,
                       corner + (row + i / kSide) * image.stride.row + i % kSide * 2 * kBlocks);
        }
        DVDP_UNROLL
        for (int i = 0; i < kRowsAtOnce * kSide; ++i) {
          const auto values = runs[i].values(image.dtype);
          DVDP_UNROLL
          for (int j = 0; j < 2 * kBlocks; ++j) {
            const int pixel = (i % kSide * 2 * Columns + j / Channels) / kSide;
            block.at[2 * half + pixel % 2].at[pixel / 2 * Channels + j % Channels] += values.at[j];
          }
        }
      }
    }
    return block;
  }

  DVDP_INLINE Lanes load_coarse() const { return coarse_.values(call.image[X].dtype); }

  DVDP_INLINE void store(int slot, const Block<Lanes>& block) const {
    store_squares<1>(slot, block);
  }
  DVDP_INLINE void store_spread(const Block<Lanes>& block) const {
    store_squares<1 << Levels>(Out, block);
  }

  DVDP_INLINE void store_coarse(const Lanes& values) const {
    Run<kBlocks>::template store<false>(call.image[Out], offset(Out, 1), values);
  }

 private:
  static constexpr int kRowsAtOnce = Levels == 1 ? 2 : 1;
  // So many images are fetched at the start, so that their loads overlap.
  static constexpr int kEarly = Kind == Resampling::Adjoint && Levels == 0                ? Out
                                : Kind == Resampling::Same || Kind == Resampling::Adjoint ? History
                                                                                          : Y;

  // Each value fills a square of side `Side`.
  template <int Side>
  DVDP_INLINE void store_squares(int slot, const Block<Lanes>& block) const {
    const Image& image = call.image[slot];
    const int64_t corner = offset(slot, 2 * Side);
    DVDP_UNROLL
    for (int half = 0; half < 2; ++half) {
      DVDP_NO_UNROLL
      for (int row = half * Side; row < (half + 1) * Side; ++row) {
        DVDP_UNROLL
        for (int run = 0; run < Side; ++run) {
          Row::template store<true>(
              image, corner + row * image.stride.row + run * 2 * kBlocks,
              Pack<2 * kBlocks>::of([&](int i) {
                const int pixel = (run * 2 * Columns + i / Channels) / Side;
                return block.at[2 * half + pixel % 2].at[pixel / 2 * Channels + i % Channels];
              }));
        }
      }
    }
  }

  DVDP_INLINE int64_t offset(int slot, int side) const {
    return this->row_offset(slot, side) + int64_t(at.column) * (side * Channels);
  }

  DVDP_INLINE void fetch(int slot, Row* rows) const {
    const int64_t corner = offset(slot, 2);
    rows[0].load(call.image[slot], corner);
    rows[1].load(call.image[slot], corner + call.image[slot].stride.row);
  }

  DVDP_INLINE Block<Lanes> blocks_of(int slot, const Row* rows) const {
    const DType dtype = call.image[slot].dtype;
    const Pack<2 * kBlocks> values[2] = {rows[0].values(dtype), rows[1].values(dtype)};
    Block<Lanes> block;
    DVDP_UNROLL
    for (int i = 0; i < 4; ++i) {
      block.at[i] = Lanes::of([&](int lane) {
        return values[i / 2].at[(lane / Channels * 2 + i % 2) * Channels + lane % Channels];
      });
    }
    return block;
  }

  Row early_[Out][2];
  Run<kBlocks> coarse_;
};

template <class Tile, class Variant>
DVDP_INLINE void run_thread(Call call, const Grid& grid, uint32_t thread) {
  Variant::pin(call);
  Tile tile(call, grid, thread);
  band_sum<Tile::Kind>(call, tile);
}

template <Resampling Kind, int Levels, class Launch>
bool launch_packed(const Call& call, Launch& launch) {
  const auto attempt = [&](auto tile) {
    if (!decltype(tile)::type::fits(call)) return false;
    with_variant<Kind>(call, [&](auto variant) { launch(tile, variant); });
    return true;
  };
  if (call.levels != Levels) return false;
  // Spreading a gradient multiplies a tile's values, for which wider ones lack the registers.
  constexpr bool kSpreads = Kind == Resampling::Adjoint && Levels > 0;
  constexpr int kWideColumns = kSpreads ? 2 : 4, kRgbColumns = kSpreads ? 1 : 2;
  // Wide planar tiles spread the cost of indexing; a small call needs the threads more.
  const bool wide = call.block_count() >= kWideTileBlocks;
  return (wide && attempt(Tag<PackedTile<Kind, Levels, kWideColumns, 1>>{})) ||
         attempt(Tag<PackedTile<Kind, Levels, 2, 1>>{}) ||
         attempt(Tag<PackedTile<Kind, Levels, kRgbColumns, 3>>{}) ||
         attempt(Tag<PackedTile<Kind, Levels, 1, 4>>{});
}

// Calls `launch` with the Tags of the fastest tile and variant that fit this call.
template <Resampling Kind, class Launch>
void choose_tile(const Call& call, Launch launch) {
  if (call.is_wide()) return launch(Tag<StridedTile<Kind, double>>{}, Tag<AnyCall>{});
  constexpr int kFewest = Kind == Resampling::Pool ? 1 : 0;
  if (launch_packed<Kind, kFewest>(call, launch)) return;
  if constexpr (Kind != Resampling::Same && Kind != Resampling::Spread) {
    if (launch_packed<Kind, kFewest + 1>(call, launch)) return;
  }
  if constexpr (Kind == Resampling::Adjoint) {
    if (launch_packed<Kind, 2>(call, launch)) return;
  }
  with_variant<Kind>(call, [&](auto variant) { launch(Tag<StridedTile<Kind, float>>{}, variant); });
}

}  // namespace dvdp
