// The transforms and products of winograd.h, compiled once for each instruction set.
#include "cpu_lanes.h"
#include "winograd.h"

namespace dvdp {
namespace {

// A 32-bit lane of a filter holds `kDepth` input channels of one output channel.
#ifdef __AVX512BF16__
using Element = BFloat16;

DVDP_INLINE Halves rounded(Floats value) { return Halves(_mm512_cvtneps_pbh(value)); }
DVDP_INLINE Words interleaved(const Floats* values) {
  return zero_extend(rounded(values[0])) | zero_extend(rounded(values[1])) << 16;
}
DVDP_INLINE Floats multiply_add(Floats sum, Words filter, Words x) {
  return _mm512_dpbf16_ps(sum, __m512bh(filter), __m512bh(x));
}
#else
using Element = float;

DVDP_INLINE Floats rounded(Floats value) { return value; }
DVDP_INLINE Words interleaved(const Floats* values) { return Words(values[0]); }
DVDP_INLINE Floats multiply_add(Floats sum, Words filter, Words x) {
  return sum + Floats(filter) * Floats(x);
}
#endif

constexpr int kDepth = 4 / sizeof(Element);
constexpr int kMostVectors = kLanes / 4;               // of a panel
constexpr int kAccumulators = kLanes == 16 ? 24 : 12;  // three quarters of the registers

DVDP_INLINE void store(void* to, Floats value) {
  const auto stored = rounded(value);
  memcpy(to, &stored, sizeof stored);
}

int64_t panel_width(int64_t outputs) {
  int64_t width = kMostVectors * kLanes;
  while (outputs % width) width /= 2;
  return width;
}

// Applies `along(from, to, step)` to the columns of a square, and then to its rows.
template <int From, int To, class Along>
DVDP_INLINE void both_ways(const Floats* from, Floats* to, Along along) {
  Floats half[To * From];
#pragma GCC unroll 4
  for (int column = 0; column < From; ++column) along(from + column, half + column, From);
#pragma GCC unroll 4
  for (int row = 0; row < To; ++row) along(half + row * From, to + row * To, 1);
}

#define DVDP_ALONG [](const Floats* a, Floats* b, int s) __attribute__((always_inline))

// The layout is [panel][point][input / kDepth][output within the panel], read from end to end.
template <class Source>
void pack_from(const Filters& filters, int64_t panel, Words* packed) {
  const int64_t vectors = panel_width(filters.outputs) / kLanes, depth = filters.inputs / kDepth;
  const int64_t* const strides = filters.strides;
  packed += panel * kPoints * depth * vectors;
  // The points' lines may all share one cache set, so they are written in runs.
  constexpr int kRun = 16 / kDepth;
  Words run[kPoints][kRun * kMostVectors];
  for (int64_t start = 0; start < depth; start += kRun) {
    for (int64_t vector = 0; vector < vectors; ++vector) {
      const Source* first = static_cast<const Source*>(filters.data) +
                            (panel * vectors + vector) * kLanes * strides[0];
      for (int k = 0; k < kRun; ++k) {
        Floats points[kDepth][kPoints];
        for (int d = 0; d < kDepth; ++d) {
          Floats taps[9];
          for (int tap = 0; tap < 9; ++tap) {
            const Source* from = first + ((start + k) * kDepth + d) * strides[1] +
                                 tap / 3 * strides[2] + tap % 3 * strides[3];
            Floats lanes;
#pragma GCC unroll 16
            for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = widen(from[lane * strides[0]]);
            taps[tap] = lanes;
          }
          both_ways<3, 4>(
              taps, points[d], DVDP_ALONG {
                const Floats ends = a[0] + a[2 * s];
                b[0] = a[0], b[3 * s] = a[2 * s];
                b[s] = 0.5f * (ends + a[s]), b[2 * s] = 0.5f * (ends - a[s]);
              });
        }
        for (int point = 0; point < kPoints; ++point) {
          const Floats values[] = {points[0][point], points[kDepth - 1][point]};
          run[point][k * vectors + vector] = interleaved(values);
        }
      }
    }
    for (int point = 0; point < kPoints; ++point) {
      memcpy(packed + (point * depth + start) * vectors, run[point],
             kRun * vectors * sizeof(Words));
    }
  }
}

__attribute__((flatten)) void pack(const Filters& filters, int64_t panel, void* packed) {
  if (filters.is_float) return pack_from<float>(filters, panel, static_cast<Words*>(packed));
  pack_from<BFloat16>(filters, panel, static_cast<Words*>(packed));
}

// Walks the tiles in the order of their pixels.
struct Tile {
  int64_t row, column, pixel;  // of its first result; `pixel` is counted through all samples

  Tile(const ConvCall& call, int64_t index) {
    const int64_t rows = index / (call.width / 2) * 2;
    row = rows % call.height, column = index % (call.width / 2) * 2;
    pixel = rows * call.width + column;
  }

  void advance(const ConvCall& call) {
    column += 2, pixel += 2;
    if (column < call.width) return;
    column = 0, pixel += call.width;
    row = row + 2 == call.height ? 0 : row + 2;
  }
};

template <bool inside>
DVDP_INLINE void transform_tile(const ConvCall& call, Tile tile, char* to, int64_t stride) {
  const int64_t inputs = call.inputs, width = call.width;
  const Element* const x = static_cast<const Element*>(call.x) + tile.pixel * inputs;
  const bool has_row[] = {tile.row > 0, true, true, tile.row + 2 < call.height};
  const bool has_column[] = {tile.column > 0, true, true, tile.column + 2 < width};
  for (int64_t c = 0; c < inputs; c += kLanes) {
    Floats pixels[kPoints], points[kPoints];
#pragma GCC unroll 16
    for (int i = 0; i < kPoints; ++i) {
      const int64_t offset = ((i / 4 - 1) * width + i % 4 - 1) * inputs + c;
      const bool present = inside || (has_row[i / 4] && has_column[i % 4]);
      pixels[i] = present ? load_lanes(x + offset) : Floats{};
    }
    both_ways<4, 4>(
        pixels, points, DVDP_ALONG {
          b[0] = a[0] - a[2 * s], b[s] = a[s] + a[2 * s];
          b[2 * s] = a[2 * s] - a[s], b[3 * s] = a[s] - a[3 * s];
        });
#pragma GCC unroll 16
    for (int i = 0; i < kPoints; ++i) store(to + i * stride + c * sizeof(Element), points[i]);
  }
}

// One point's matrix product: `tiles` rows of `depth` lanes, times a panel's filters.
struct Product {
  const char* x;
  const Words* filters;
  Floats* sums;
  int64_t tiles, depth;
  // The next point's filters are fetched a little at each step, while these are used many times.
  const char* ahead;
  int64_t pace;
};

template <int Vectors, int Rows>
DVDP_INLINE void multiply(Product p) {
  for (; p.tiles >= Rows; p.tiles -= Rows, p.x += Rows * p.depth * 4, p.sums += Rows * Vectors) {
    Floats sums[Rows * Vectors] = {};
    for (int64_t k = 0; k < p.depth; ++k, p.ahead += p.pace) {
      __builtin_prefetch(p.ahead, 0, 2);
      if (Vectors > 2) __builtin_prefetch(p.ahead + 64, 0, 2);
      Words filters[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        filters[v] = load_unaligned<Words>(p.filters + k * Vectors + v);
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row) {
        const Words x = Words{} + load_unaligned<uint32_t>(p.x + (row * p.depth + k) * 4);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          sums[row * Vectors + v] = multiply_add(sums[row * Vectors + v], filters[v], x);
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) p.sums[i] = sums[i];
  }
  if constexpr (Rows > 1) multiply<Vectors, Rows * 2 / 3>(p);
}

template <int Vectors>
void convolve_panels(const ConvCall call, Tile first, int64_t count, int64_t first_panel,
                     int64_t last_panel, char* room) {
  constexpr int kRows = kAccumulators / (Vectors > 1 ? Vectors : 2);
  const int64_t depth = call.inputs / kDepth, groups = (count + kRows - 1) / kRows;
  const int64_t x_stride = point_bytes(count, depth * 4);
  const int64_t sum_stride = point_bytes(count, Vectors * sizeof(Floats)) / sizeof(Floats);
  const int64_t pace = (Vectors * sizeof(Words) + groups - 1) / groups;
  Floats* const sums = reinterpret_cast<Floats*>(room + kPoints * x_stride);

  Tile tile = first;
  for (int64_t t = 0; t < count; ++t, tile.advance(call)) {
    const bool inside =
        tile.row && tile.column && tile.row + 2 < call.height && tile.column + 2 < call.width;
    char* const to = room + t * depth * 4;
    inside ? transform_tile<true>(call, tile, to, x_stride)
           : transform_tile<false>(call, tile, to, x_stride);
  }

  for (int64_t panel = first_panel; panel < last_panel; ++panel) {
    for (int point = 0; point < kPoints; ++point) {
      const Words* filters =
          static_cast<const Words*>(call.packed) + (panel * kPoints + point) * depth * Vectors;
      const char* next = reinterpret_cast<const char*>(filters + depth * Vectors);
      multiply<Vectors, kRows>(
          {room + point * x_stride, filters, sums + point * sum_stride, count, depth, next, pace});
    }
    tile = first;
    for (int64_t t = 0; t < count; ++t, tile.advance(call)) {
      for (int v = 0; v < Vectors; ++v) {
        Floats points[kPoints], pixels[4];
#pragma GCC unroll 16
        for (int i = 0; i < kPoints; ++i) points[i] = sums[i * sum_stride + t * Vectors + v];
        both_ways<4, 2>(
            points, pixels,
            DVDP_ALONG { b[0] = a[0] + a[s] + a[2 * s], b[s] = a[s] - a[2 * s] - a[3 * s]; });
        Element* const y = static_cast<Element*>(call.y) + (panel * Vectors + v) * kLanes;
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          store(y + (tile.pixel + i / 2 * call.width + i % 2) * call.outputs, pixels[i]);
        }
      }
    }
  }
}

__attribute__((flatten)) void convolve(const ConvCall& call, int64_t first_tile, int64_t count,
                                       int64_t first_panel, int64_t last_panel, void* room) {
  const int64_t vectors = panel_width(call.outputs) / kLanes;
  const auto panels = vectors == 1   ? convolve_panels<1>
                      : vectors == 2 ? convolve_panels<2>
                                     : convolve_panels<kMostVectors>;
  panels(call, Tile(call, first_tile), count, first_panel, last_panel, static_cast<char*>(room));
}

}  // namespace

const Winograd DVDP_WINOGRAD = {sizeof(Element), panel_width, pack, convolve};

}  // namespace dvdp
