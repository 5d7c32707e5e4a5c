// What the Winograd kernels share: tiles, their transforms, and the matrix product of one point.
#pragma once

#include "../common/lanes.h"
#include "call.h"
#include "schemes.h"

namespace dvdp {
namespace {

// A 32-bit lane of a product's operand holds `kDepth` terms of one sum.
#ifdef __AVX512BF16__
using Element = BFloat16;

DVDP_INLINE Words interleaved(Floats first, Floats second) {
  const Words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto both = __m512i(_mm512_cvtne2ps_pbh(second, first));
  return Words(_mm512_permutexvar_epi16(__m512i(lane | (lane + 16) << 16), both));
}
DVDP_INLINE Floats multiply_add(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#else
using Element = float;

DVDP_INLINE Words interleaved(Floats first, Floats) { return Words(first); }
DVDP_INLINE Floats multiply_add(Floats sum, Words a, Words b) {
  return sum + Floats(a) * Floats(b);
}
#endif

constexpr int64_t kElementBytes = sizeof(Element);
constexpr int kDepth = 4 / kElementBytes;
constexpr int kMostVectors = kLanes / 4;               // of a panel
constexpr int kAccumulators = kLanes == 16 ? 24 : 12;  // three quarters of the registers

// Calls `use` with a pointer to the filters, of their own type.
template <class Use>
DVDP_INLINE auto with_values(const Filters& filters, Use use) {
  if (filters.stored == kFloat32) return use(static_cast<float*>(filters.data));
  if (filters.stored == kBFloat16) return use(static_cast<BFloat16*>(filters.data));
  return use(static_cast<Float16*>(filters.data));
}

int64_t panel_width(int64_t channels) {
  int64_t width = kMostVectors * kLanes;
  while (channels % width) width /= 2;
  return width;
}

template <const Matrix& M, bool Transposed>
DVDP_INLINE void along(const Floats* from, Floats* to, int step) {
#pragma GCC unroll 6
  for (int i = 0; i < (Transposed ? M.columns : M.rows); ++i) {
    Floats sum = -Floats{};  // the zero whose addition the compiler may leave out
#pragma GCC unroll 6
    for (int j = 0; j < (Transposed ? M.rows : M.columns); ++j) {
      const float factor = Transposed ? M.at[j][i] : M.at[i][j];
      if (factor != 0) sum += factor * from[j * step];
    }
    to[i * step] = sum;
  }
}

// Applies the matrix to the columns of a square, and then to its rows.
template <const Matrix& M, bool Transposed = false>
DVDP_INLINE void both_ways(const Floats* from, Floats* to) {
  constexpr int kFrom = Transposed ? M.rows : M.columns, kTo = Transposed ? M.columns : M.rows;
  Floats half[kTo * kFrom];
#pragma GCC unroll 6
  for (int column = 0; column < kFrom; ++column) {
    along<M, Transposed>(from + column, half + column, kFrom);
  }
#pragma GCC unroll 6
  for (int row = 0; row < kTo; ++row) along<M, Transposed>(half + row * kFrom, to + row * kTo, 1);
}

// Walks the tiles in the order of their pixels.
struct Tile {
  int64_t sample, row, column;

  Tile(const ConvCall& call, int64_t index)
      : sample(index / call.tile_columns / call.tile_rows),
        row(index / call.tile_columns % call.tile_rows),
        column(index % call.tile_columns) {}

  void advance(const ConvCall& call) {
    if (++column < call.tile_columns) return;
    column = 0;
    if (++row == call.tile_rows) row = 0, ++sample;
  }
};

// A square of pixels, some of which may lie outside their image. By default, all do.
template <int Side>
class Window {
 public:
  Window() = default;
  Window(const Images& images, Tile tile, int step, int lead)
      : data_(static_cast<Element*>(images.data)),
        across_(images.channels),
        down_(images.width * images.channels) {
    const int64_t top = tile.row * step - lead, left = tile.column * step - lead;
    corner_ = (tile.sample * images.height + top) * down_ + left * across_;
    uint64_t columns = 0;
    for (int i = 0; i < Side; ++i) columns |= (uint64_t(left + i) < uint64_t(images.width)) << i;
    for (int i = 0; i < Side; ++i) {
      if (uint64_t(top + i) < uint64_t(images.height)) present_ |= columns << i * Side;
    }
  }

  DVDP_INLINE void read(int64_t channel, Floats* pixels) const {
#pragma GCC unroll 36
    for (int i = 0; i < Side * Side; ++i) {
      pixels[i] = __builtin_expect(has(i), 1) ? load_lanes(at(i, channel)) : Floats{};
    }
  }

  DVDP_INLINE void write(int64_t channel, const Floats* pixels, Floats bias) const {
#pragma GCC unroll 16
    for (int i = 0; i < Side * Side; ++i) {
      if (has(i)) store_lanes(at(i, channel), pixels[i] + bias);
    }
  }

  // The hardware does not follow so many short streams.
  DVDP_INLINE void prefetch(int64_t channel) const {
#pragma GCC unroll 36
    for (int i = 0; i < Side * Side; ++i) __builtin_prefetch(at(i, channel), 0, 2);
  }

 private:
  DVDP_INLINE bool has(int i) const { return present_ >> i & 1; }
  DVDP_INLINE Element* at(int i, int64_t channel) const {
    return data_ + (corner_ + i / Side * down_ + i % Side * across_ + channel);
  }

  Element* data_ = nullptr;
  int64_t across_ = 0, down_ = 0, corner_ = 0;
  uint64_t present_ = 0;
};

// One point's matrix product: `rows` by `depth` lanes, times `depth` by a panel's width.
struct Product {
  const char *left, *panel;
  Floats* sums;
  int64_t rows, depth;
  int64_t stride;  // of `left`, in bytes: from row to row, or with `Transposed` along the depth
  // These bytes are fetched a little at each step. By default they are the next point's panel.
  const char* ahead;
  int64_t ahead_bytes, pace;
};

// The transposed product has kGradientRows rows, and a last group of few would wait on its sums.
template <bool Transposed, int Vectors>
constexpr int kRows = Transposed && Vectors < kMostVectors ? kGradientRows / Vectors
                                                           : kAccumulators / std::max(Vectors, 2);

template <bool Transposed, int Vectors, int Rows = kRows<Transposed, Vectors>>
DVDP_INLINE void multiply_rows(Product p) {
  const int64_t down = Transposed ? 4 : p.stride, across = Transposed ? p.stride : 4;
  for (; p.rows >= Rows; p.rows -= Rows, p.left += Rows * down, p.sums += Rows * Vectors) {
    Floats sums[Rows * Vectors] = {};
    for (int64_t k = 0; k < p.depth; ++k, p.ahead += p.pace) {
      __builtin_prefetch(p.ahead, 0, 2);
      if (Vectors > 2) __builtin_prefetch(p.ahead + 64, 0, 2);
      Words panel[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        panel[v] = load_unaligned<Words>(p.panel + (k * Vectors + v) * sizeof(Words));
      }
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const Words left = Words{} + load_unaligned<uint32_t>(p.left + row * down + k * across);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          sums[row * Vectors + v] = multiply_add(sums[row * Vectors + v], panel[v], left);
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) p.sums[i] = sums[i];
  }
  if constexpr (Rows > 1) multiply_rows<Transposed, Vectors, Rows * 2 / 3>(p);
}

// The products of all points. Their operands and sums lie these many bytes apart.
struct PointStrides {
  int64_t left, panel, sums;
};

template <bool Transposed, int Vectors>
DVDP_INLINE void multiply_points(Product p, int points, PointStrides strides) {
  const int64_t groups = (p.rows + kRows<Transposed, Vectors> - 1) / kRows<Transposed, Vectors>;
  const char* const given = p.ahead;
  const int64_t bytes = given ? p.ahead_bytes / points : p.depth * Vectors * sizeof(Words);
  p.pace = (bytes + groups * p.depth - 1) / (groups * p.depth);
  for (int point = 0; point < points; ++point) {
    p.ahead = given ? given + point * bytes : p.panel + strides.panel;
    multiply_rows<Transposed, Vectors>(p);
    p.left += strides.left, p.panel += strides.panel, p.sums += strides.sums / sizeof(Floats);
  }
}

template <bool Transposed>
__attribute__((noinline)) void multiply(const Product& p, int64_t vectors, int points,
                                        PointStrides strides) {
  if (vectors == kMostVectors) return multiply_points<Transposed, kMostVectors>(p, points, strides);
  if (vectors == 2) return multiply_points<Transposed, 2>(p, points, strides);
  if constexpr (kLanes == 16) multiply_points<Transposed, 1>(p, points, strides);
}

}  // namespace
}  // namespace dvdp
