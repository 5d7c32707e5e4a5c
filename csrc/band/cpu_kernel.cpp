// A vector holds one corner of several neighbouring blocks, in memory order: as many whole pixels
// as fit, or a slice of one pixel's channels. Shuffles with run-time indices part and rejoin left
// and right neighbours, so one code path serves planar images and any number of inner channels.
#include "../common/lanes.h"
// After the lanes.
#include "block_math.h"
#include "variant.h"

namespace dvdp {
namespace {

DVDP_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// Exact for lane numbers, and far cheaper than a division for each.
DVDP_INLINE Ints quotient(Ints lanes, uint32_t by) { return lanes * int(0xffff / by + 1) >> 16; }

// Noise is made ahead in whole vectors, so that narrow rows and odd channel counts waste none.
class NoiseQueue {
 public:
  // Next come `count` blocks of a sample, from the given pixel's first channel on.
  void restart(const Call& call, uint32_t sample, uint32_t pixel, int64_t count) {
    stream_ = noise_stream(call.key, sample);
    channels_ = call.blocks.channel, channel_stride_ = call.blocks_per_channel();
    const Words whole = Words(quotient(lane_numbers(), channels_));
    channel_ = Words(lane_numbers()) - whole * channels_, pixel_ = whole + pixel;
    head_ = tail_ = 0, missing_ = count;
  }

  DVDP_INLINE Block<Floats> take(int count) {
    if (head_ + count > tail_) refill();
    Block<Floats> z;
    DVDP_UNROLL
    for (int i = 0; i < 4; ++i) z.at[i] = load_lanes(values_[i] + head_);
    head_ += count;
    return z;
  }

 private:
  static constexpr int kInterleaved = kLanes == 16 ? 4 : 2, kAhead = 256;

  __attribute__((noinline)) void refill() {
    if (head_ < tail_) {
      for (auto& corner : values_) memmove(corner, corner + head_, sizeof(Floats));
    }
    tail_ -= head_, head_ = 0;
    const NoiseStream stream = stream_;
    const uint32_t pixel_step = kLanes / channels_, channel_step = kLanes % channels_;
    for (; tail_ < kAhead && missing_ > 0; missing_ -= kInterleaved * kLanes) {
      Words index[kInterleaved];
      for (Words& next : index) {
        next = channel_ * channel_stride_ + pixel_;
        channel_ += channel_step;
        const Words wrapped = Words(channel_ >= channels_);  // all ones where true
        channel_ -= wrapped & channels_, pixel_ += pixel_step - wrapped;
      }
      Block<Floats> z[kInterleaved];
      draw_normals<kInterleaved>(stream, index, z);
      for (const Block<Floats>& drawn : z) {
        for (int i = 0; i < 4; ++i) memcpy(values_[i] + tail_, &drawn.at[i], sizeof(Floats));
        tail_ += kLanes;
      }
    }
    // Spare lanes are computed too, and stale bits there could be slow subnormals.
    for (auto& corner : values_) memset(corner + tail_, 0, sizeof(Floats));
  }

  alignas(64) float values_[4][kAhead + (kInterleaved + 1) * kLanes];
  Words channel_, pixel_;
  NoiseStream stream_;
  uint32_t channels_, channel_stride_;
  int head_, tail_;
  int64_t missing_;
};

// What is the same for every tile of a call.
struct Geometry {
  int pixels, channels;  // in one vector
  Ints left, right, front, back;
  // Rows of blocks that start before this offset may be read in whole vectors, which run on into
  // the rest of the image. It is 0 where the pixels of a row are not packed.
  int64_t vector_limit[Out];

  explicit Geometry(const Call& call) {
    const Axes<uint32_t>& blocks = call.blocks;
    channels = smaller(blocks.channel, kLanes), pixels = kLanes / channels;
    const Ints lane = lane_numbers(), whole = quotient(lane, channels);
    const Ints channel = lane - whole * channels, pixel = whole < pixels ? whole : Ints{};
    // Where a pixel is in two vectors of consecutive pixels, or of left and right neighbours.
    const auto in_row = [&](Ints at) {
      return (at < pixels ? at * channels : (at - pixels) * channels + kLanes) + channel;
    };
    const auto in_pair = [&](Ints at) {
      return (at & 1) * kLanes + (at >> 1) * channels + channel;
    };
    left = in_row(2 * pixel), right = in_row(2 * pixel + 1);
    front = in_pair(pixel), back = in_pair(pixels + pixel);

    const int64_t spare_blocks = (pixels - blocks.column % pixels) % pixels;
    const int64_t spare_lanes = (kLanes - pixels * blocks.channel % kLanes) % kLanes;
    for (int slot = X; slot < Out; ++slot) {
      const Axes<int64_t>& stride = call.image[slot].stride;
      const int64_t side = call.block_side(slot);
      const bool packed = (blocks.channel == 1 || stride.channel == 1) &&
                          (pixels == 1 || stride.column == blocks.channel);
      const int64_t last_row = (blocks.sample - 1) * stride.sample +
                               (blocks.plane - 1) * stride.plane +
                               (blocks.row - 1) * side * stride.row;
      const int64_t overrun = spare_blocks * side * stride.column + spare_lanes;
      vector_limit[slot] = packed ? last_row - overrun + 1 : 0;
    }
  }
};

// `Levels` is that of the call, or -1 to read it at run time. A `Plain` tile has all the channels
// of its pixels, and may read whole vectors.
template <Resampling Kind, int Levels, bool Plain>
struct Tile {
  using Lanes = Floats;

  const Call& call;
  const Geometry& geometry;
  NoiseQueue& noise;
  const Weights<float>* gains;
  const int64_t* row_start;  // for each image
  int64_t column, channel;
  int columns, channels;  // of blocks, in this tile

  DVDP_INLINE Weights<float> gain(int slot) const { return gains[slot]; }
  DVDP_INLINE Block<Floats> draw() { return noise.take(columns * channels); }
  DVDP_INLINE Block<Floats> load_x() const { return load_block<Levels>(X); }
  DVDP_INLINE Block<Floats> load(int slot) const { return load_block<0>(slot); }

  DVDP_INLINE Floats load_coarse() const {
    const Image& image = call.image[X];
    const int64_t at = offset(X, 1);
    if (!reads_vectors(X)) return gather(image, geometry, at, columns, channels, 0);
    Floats value;
    with_typed_data<float>(image, [&](auto* data) { value = load_lanes(data + at); });
    return value;
  }

  DVDP_INLINE void store(int slot, const Block<Floats>& block) const {
    store_block<0>(slot, block);
  }
  DVDP_INLINE void store_spread(const Block<Floats>& block) const {
    store_block<Levels>(Out, block);
  }

  DVDP_INLINE void store_coarse(Floats value) const {
    with_typed_data<float>(call.image[Out], [&](auto* data) __attribute__((always_inline)) {
      store_pixels(data + offset(Out, 1), value, call.blocks.column - column);
    });
  }

 private:
  DVDP_INLINE bool reads_vectors(int slot) const {
    return Plain || row_start[slot] < geometry.vector_limit[slot];
  }

  DVDP_INLINE int64_t offset(int slot, int64_t side) const {
    const Axes<int64_t>& stride = call.image[slot].stride;
    return row_start[slot] + column * side * stride.column + channel * stride.channel;
  }

  // Spare lanes may land further along the row, which a later store writes again.
  template <class Element>
  DVDP_INLINE void store_pixels(Element* to, Floats value, int64_t left_in_row) const {
    const auto stored = as_stored(to, value);
    const int64_t room = !Plain && call.blocks.channel > kLanes ? channels : left_in_row * channels;
    if (room >= kLanes) {
      store_unaligned(to, stored);
    } else {
      store_some(to, stored, room);
    }
  }

  template <int Depth>
  DVDP_INLINE void store_block(int slot, const Block<Floats>& block) const {
    const Axes<int64_t>& stride = call.image[slot].stride;
    const int levels = Depth < 0 ? call.levels : Depth;
    const int64_t at = offset(slot, int64_t(2) << levels);
    with_typed_data<float>(call.image[slot], [&](auto* data) __attribute__((always_inline)) {
      DVDP_UNROLL
      for (int i = 0; i < 2; ++i) {
        store_pairs<Depth>(data + at + (i * stride.row << levels), stride, block.at[2 * i],
                           block.at[2 * i + 1], call.blocks.column - column, levels);
      }
    });
  }

  // Left and right neighbours, each over a square of side 2^depth. The row has room for `pairs`.
  template <int Depth, class Element>
  DVDP_INLINE void store_pairs(Element* to, const Axes<int64_t>& stride, Floats left, Floats right,
                               int64_t pairs, int depth) const {
    const int64_t pixels = geometry.pixels;
    store_squares<Depth>(to, stride, pick(left, right, geometry.front), 2 * pairs, depth);
    if (2 * pairs <= pixels) return;
    store_squares<Depth>(to + (pixels * stride.column << depth), stride,
                         pick(left, right, geometry.back), 2 * pairs - pixels, depth);
  }

  template <int Depth, class Element>
  DVDP_INLINE void store_squares(Element* to, const Axes<int64_t>& stride, Floats value,
                                 int64_t left_in_row, int depth) const {
    if constexpr (Depth == 0) {
      store_pixels(to, value, left_in_row);
    } else if constexpr (Depth > 0) {
      store_pairs<Depth - 1>(to, stride, value, value, left_in_row, Depth - 1);
      store_pairs<Depth - 1>(to + (stride.row << (Depth - 1)), stride, value, value, left_in_row,
                             Depth - 1);
    } else {
      store_deep(to, stride, value, left_in_row, depth);
    }
  }

  // The same for any depth.
  template <class Element>
  __attribute__((noinline)) void store_deep(Element* to, const Axes<int64_t>& stride, Floats value,
                                            int64_t left_in_row, int depth) const {
    if (depth == 0) return store_pixels(to, value, left_in_row);
    for (int i = 0; i < 2; ++i) {
      store_pairs<-1>(to + (i * stride.row << (depth - 1)), stride, value, value, left_in_row,
                      depth - 1);
    }
  }

  template <int Depth>
  DVDP_INLINE Block<Floats> load_block(int slot) const {
    const Image& image = call.image[slot];
    const int levels = Depth < 0 ? call.levels : Depth, pixels = geometry.pixels;
    const int64_t at = offset(slot, int64_t(2) << levels);
    const int64_t down = image.stride.row << levels,
                  across = pixels * image.stride.column << levels;
    Floats part[4];
    if (Depth >= 0 && reads_vectors(slot)) {
      with_typed_data<float>(image, [&](auto* data) __attribute__((always_inline)) {
        DVDP_UNROLL
        for (int i = 0; i < 4; ++i) {
          part[i] = pooled<Depth>(data + at + i / 2 * down + i % 2 * across, image.stride);
        }
      });
    } else {
      DVDP_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int count = i % 2 ? 2 * columns - pixels : smaller(2 * columns, pixels);
        part[i] =
            gather(image, geometry, at + i / 2 * down + i % 2 * across, count, channels, levels);
      }
    }
    return {{pick(part[0], part[1], geometry.left), pick(part[0], part[1], geometry.right),
             pick(part[2], part[3], geometry.left), pick(part[2], part[3], geometry.right)}};
  }

  // Consecutive pixels, each the sum of a square of side 2^Depth.
  template <int Depth, class Element>
  DVDP_INLINE Floats pooled(const Element* from, const Axes<int64_t>& stride) const {
    if constexpr (Depth <= 0) {
      return load_lanes(from);
    } else {
      const int64_t down = stride.row << (Depth - 1);
      const Element* next = from + (geometry.pixels * stride.column << (Depth - 1));
      const Floats a = pooled<Depth - 1>(from, stride) + pooled<Depth - 1>(from + down, stride);
      const Floats b = pooled<Depth - 1>(next, stride) + pooled<Depth - 1>(next + down, stride);
      return pick(a, b, geometry.left) + pick(a, b, geometry.right);
    }
  }

  // The same for any strides and depth, and reading nothing beyond `count` pixels.
  __attribute__((noinline)) static Floats gather(const Image& image, const Geometry& geometry,
                                                 int64_t at, int count, int channels, int depth) {
    const Axes<int64_t>& stride = image.stride;
    if (count <= 0) return Floats{};
    if (depth > 0) {
      const int pixels = geometry.pixels;
      const auto two_rows = [&](int64_t from, int some) {
        return gather(image, geometry, from, some, channels, depth - 1) +
               gather(image, geometry, from + (stride.row << (depth - 1)), some, channels,
                      depth - 1);
      };
      const Floats a = two_rows(at, smaller(2 * count, pixels));
      const Floats b = two_rows(at + (pixels * stride.column << (depth - 1)), 2 * count - pixels);
      return pick(a, b, geometry.left) + pick(a, b, geometry.right);
    }
    Floats value{};
    with_typed_data<float>(image, [&](auto* data) {
      if (stride.column == 0 && stride.channel == 0) {  // the gradient of a sum, for one
        value = widen(data[at]) - Floats{};
      } else if (stride.column == 1 && channels == 1 && count == kLanes) {
        value = load_lanes(data + at);
      } else {
        std::remove_pointer_t<decltype(data)> lanes[kLanes] = {};
        for (int channel = 0; channel < channels; ++channel) {
          for (int pixel = 0; pixel < count; ++pixel) {
            lanes[pixel * channels + channel] =
                data[at + pixel * stride.column + channel * stride.channel];
          }
        }
        value = load_lanes(lanes);
      }
    });
    return value;
  }
};

// The call is copied, so that the compiler knows that no store changes it.
template <Resampling Kind, int Levels, class Variant>
__attribute__((noinline)) void compute_rows(const Call& given, const Geometry& shared,
                                            uint32_t begin, uint32_t end) {
  constexpr bool kPlain = !std::is_same_v<Variant, AnyCall>;
  Call call = given;
  Variant::pin(call);
  const Geometry geometry = shared;
  const Axes<uint32_t> blocks = call.blocks;
  const uint32_t sample_rows = blocks.plane * blocks.row;
  NoiseQueue noise;
  Weights<float> gains[GainSlots];
  int64_t row_start[ImageSlots], row_step[ImageSlots];
  Tile<Kind, Levels, kPlain> tile{call, geometry, noise, gains, row_start, 0, 0, 0, 0};

  for (uint32_t next = begin; next < end;) {
    const uint32_t sample = next / sample_rows, within = next % sample_rows;
    const uint32_t sample_end = smaller(next + (sample_rows - within), end);
    if (next == begin || within == 0) {
      DVDP_UNROLL
      for (int slot = 0; slot < GainSlots; ++slot) {
        gains[slot] = weights<Kind, float>(call, slot, sample);
      }
      if (call.draws_noise) {
        const int64_t count = int64_t(sample_end - next) * blocks.column * blocks.channel;
        noise.restart(given, sample, within * blocks.column, count);
      }
    }
    const uint32_t plane = within / blocks.row, first_row = within % blocks.row;
    DVDP_UNROLL
    for (int slot = 0; slot < kSlots<Kind>; ++slot) {
      const Axes<int64_t>& stride = call.image[slot].stride;
      row_step[slot] = call.block_side(slot) * stride.row;
      row_start[slot] = sample * stride.sample + plane * stride.plane + first_row * row_step[slot];
    }
    const uint32_t run_end =
        call.even_rows ? sample_end : smaller(next + (blocks.row - first_row), end);
    for (; next < run_end; ++next) {
      for (tile.column = 0; tile.column < blocks.column; tile.column += geometry.pixels) {
        tile.columns = smaller(geometry.pixels, blocks.column - tile.column);
        tile.channel = 0;
        do {
          tile.channels =
              kPlain ? geometry.channels : smaller(kLanes, blocks.channel - tile.channel);
          band_sum<Kind>(call, tile);
        } while (!kPlain && (tile.channel += kLanes) < blocks.channel);
      }
      DVDP_UNROLL
      for (int slot = 0; slot < kSlots<Kind>; ++slot) row_start[slot] += row_step[slot];
    }
  }
}

// How many rows, from the call's first, a plain variant can read in whole vectors.
[[maybe_unused]] int64_t plain_rows(const Call& call, const Geometry& geometry) {
  int64_t rows = call.even_rows && call.blocks.channel <= kLanes ? call.rows() : 0;
  for (int slot = X; slot < Out; ++slot) {
    if (!call.has_image(slot)) continue;
    const int64_t step = call.block_side(slot) * call.image[slot].stride.row;
    const int64_t limit = geometry.vector_limit[slot];
    rows = limit > 0 && step > 0 ? smaller(rows, (limit + step - 1) / step) : 0;
  }
  return rows;
}

template <Resampling Kind, int Levels>
void compute_share(const Call& call, uint32_t begin, uint32_t end) {
  const Geometry geometry(call);
  if constexpr (Levels >= 0 && kLanes > 4 && Kind != Resampling::Adjoint) {
    const uint32_t plain_end = smaller(plain_rows(call, geometry), end);
    if (begin < plain_end) {
      with_variant<Kind>(call, [&](auto variant) {
        compute_rows<Kind, Levels, typename decltype(variant)::type>(call, geometry, begin,
                                                                     plain_end);
      });
      begin = plain_end;
    }
  }
  if (begin < end) compute_rows<Kind, Levels, AnyCall>(call, geometry, begin, end);
}

}  // namespace

void DVDP_KERNEL(const Call& call, uint32_t begin, uint32_t end) {
  with_resampling(call, [&](auto kind) {
    constexpr Resampling Kind = decltype(kind)::value;
    constexpr int kFewest = Kind == Resampling::Pool ? 1 : 0;
    if (call.levels == kFewest) return compute_share<Kind, kFewest>(call, begin, end);
    if constexpr (Kind != Resampling::Same && Kind != Resampling::Spread) {
      if (call.levels == kFewest + 1) return compute_share<Kind, kFewest + 1>(call, begin, end);
      if constexpr (Kind == Resampling::Adjoint) {
        if (call.levels == 2) return compute_share<Kind, 2>(call, begin, end);
      }
      compute_share<Kind, -1>(call, begin, end);
    }
  });
}

}  // namespace dvdp
