// Convolutions, and attention on their kernels, on a CPU: shares the work out among threads.
#include "../common/cpu_module.h"
#include "call.h"

namespace dvdp {
namespace {

// A block's transformed tiles and its sums should stay in a core's own cache.
constexpr int64_t kBlockBytes = 768 << 10, kFewestTiles = 24, kMostTiles = 96;
// Filters larger than this are packed anew for each block, which must then be larger to repay it.
constexpr int64_t kPackedBytes = 10 << 20, kPackingBlockBytes = 6 << 20, kMostPackingTiles = 512;
// The filters' gradient is read and written once for each block, so its blocks are larger.
constexpr int64_t kGradientBlockBytes = 4 << 20, kFewestGradientTiles = 128,
                  kMostGradientTiles = 512;
// The most memory for the threads' separate sums of that gradient.
constexpr int64_t kPartsBytes = 32 << 20;

const MatrixKernels& kernels_for([[maybe_unused]] int set) {
#ifdef DVDP_AVX512BF16
  if (set == Avx512Bf16) return convolution_avx512bf16;
#endif
#ifdef __x86_64__
  if (set == Avx2 || set == Avx512) return set == Avx2 ? convolution_avx2 : convolution_avx512;
#endif
  throw py::value_error("this instruction set has no convolutions");
}

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The divisor of `threads` that, sharing out `across` and leaving `down` to its cofactor, gives the
// busiest thread least.
int64_t best_split(int64_t threads, int64_t across, int64_t down) {
  const auto load = [&](int64_t n) { return divide_up(across, n) * divide_up(down, threads / n); };
  int64_t best = 1;
  for (int64_t n = 2; n <= std::min(threads, across); ++n) {
    if (threads % n == 0 && load(n) < load(best)) best = n;
  }
  return best;
}

struct alignas(64) Line {
  char bytes[64];
};

// Kept from call to call, since fresh memory costs more than a small convolution.
thread_local std::vector<Line> kept;

char* scratch(int64_t bytes) {
  const size_t lines = divide_up(bytes, sizeof(Line));
  if (lines > kept.size()) kept = std::vector<Line>(lines);
  return kept.data()->bytes;
}

using Shape = std::array<int64_t, 4>;  // samples, channels, height, width
using Source = std::tuple<uintptr_t, int, std::array<int64_t, 3>>;  // address, Stored, strides

// One scheme on one instruction set, for these numbers of channels.
class Layer {
 public:
  Layer(int set, size_t scheme, int64_t outputs, int64_t inputs)
      : kernel_(kernels_for(set)),
        scheme_(kernel_.schemes[scheme]),
        outputs_(outputs),
        inputs_(inputs),
        width_(kernel_.panel_width(outputs)),
        panels_{0, outputs / width_},
        row_bytes_(inputs * kernel_.element_size) {}

  int64_t packed_bytes() const { return panels_.end * panel_bytes(); }

  void pack(const Source& source, uintptr_t address, int threads) const {
    char* const packed = reinterpret_cast<char*>(address);
    const Filters filters = filters_of(source);
#pragma omp parallel for num_threads(threads) schedule(static) if (panels_.end > 1)
    for (int64_t panel = 0; panel < panels_.end; ++panel) {
      scheme_.pack(filters, panel, packed + panel * panel_bytes());
    }
  }

  // Reads the filters from `packed`, or if that is null, from `source`.
  void convolve(uintptr_t x, const Shape& x_shape, uintptr_t y, const Shape& y_shape,
                uintptr_t packed, const Source& source, uintptr_t bias, int threads) const {
    ConvCall call = call_of(x, x_shape, y, y_shape, source);
    call.packed = reinterpret_cast<const void*>(packed);
    call.bias = reinterpret_cast<const float*>(bias);
    const Range tiles{0, x_shape[0] * call.tile_rows * call.tile_columns};
    if (!tiles.size()) return;
    const int64_t sum_bytes = width_ * sizeof(float), panels = panels_.end;
    const bool packs_first = !packed && tiles.end > kMostTiles && packed_bytes() <= kPackedBytes;
    const bool packs_as_it_goes = !packed && !packs_first;
    const int64_t tile_bytes = scheme_.points * (row_bytes_ + sum_bytes);
    const int64_t block_tiles =
        packs_as_it_goes
            ? std::clamp(kPackingBlockBytes / tile_bytes, kMostTiles, kMostPackingTiles)
            : std::clamp(kBlockBytes / tile_bytes, kFewestTiles, kMostTiles);
    int64_t blocks = divide_up(tiles.end, block_tiles);
    blocks = std::max(blocks, std::min(divide_up(threads, panels), tiles.end));
    const int64_t most = divide_up(tiles.end, blocks);
    const int64_t room = points_bytes(most * row_bytes_) + points_bytes(most * sum_bytes) +
                         (packs_as_it_goes ? panel_bytes() : 0);
    char* const rooms = scratch(threads * room + (packs_first ? packed_bytes() : 0));
    if (packs_first) {
      call.packed = rooms + threads * room;
      pack(source, reinterpret_cast<uintptr_t>(call.packed), threads);
    }
    advise_huge_pages(call.y.data,
                      y_shape[0] * y_shape[1] * y_shape[2] * y_shape[3] * kernel_.element_size);

    // Threads that share a block each transform its tiles, and so read no filter twice.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (int share = 0; share < threads; ++share) {
      const Range pieces = Range{0, blocks * panels}.share(share, threads);
      pieces.by_runs_of(panels, [&](int64_t block, Range own) {
        scheme_.convolve(call, tiles.share(block, blocks), own, rooms + share * room);
      });
    }
  }

  void gradient(uintptr_t x, const Shape& x_shape, uintptr_t y, const Shape& y_shape,
                const Source& target, int threads) const {
    const ConvCall call = call_of(x, x_shape, y, y_shape, target);
    const Range tiles{0, x_shape[0] * call.tile_rows * call.tile_columns};
    const int64_t count = outputs_ * inputs_ * scheme_.taps;
    const int64_t fitting = kGradientBlockBytes / scheme_.points / row_bytes_;
    int64_t blocks =
        divide_up(tiles.end, std::clamp(fitting, kFewestGradientTiles, kMostGradientTiles));
    // Threads that share the tiles out need sums of their own, but transform no tile twice.
    int64_t parts = std::clamp<int64_t>(std::min(blocks, kPartsBytes / (4 * count)), 1, threads);
    while (threads % parts) --parts;
    blocks = divide_up(blocks, parts) * parts;

    // The threads of a part form a grid over the panels of x and of y.
    const int64_t x_width = kernel_.panel_width(inputs_), team = threads / parts;
    const Range x_panels{0, inputs_ / x_width};
    const int64_t across = best_split(team, x_panels.end, panels_.end);

    const int64_t lane_bytes =
        divide_up(divide_up(tiles.end, blocks) * kernel_.element_size, 4) * 4;
    const int64_t room = divide_up(x_panels.end, across) * points_bytes(lane_bytes * x_width) +
                         points_bytes(lane_bytes * width_) +
                         points_bytes(kGradientRows * x_width * sizeof(float));
    char* const rooms = scratch(threads * room + (blocks > 1 ? parts * count * sizeof(float) : 0));
    float* const sums = reinterpret_cast<float*>(rooms + threads * room);

#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static, 1)
      for (int share = 0; share < threads; ++share) {
        const Range of_x = x_panels.share(share / parts % across, across);
        const Range of_y = panels_.share(share / parts / across, team / across);
        if (!of_x.size() || !of_y.size()) continue;
        const Range own = Range{0, blocks}.share(share % parts, parts);
        ConvCall part = call;
        if (blocks > 1) {
          part.filters = {sums + share % parts * count,
                          kFloat32,
                          outputs_,
                          inputs_,
                          {scheme_.taps * inputs_, 1, inputs_}};
        }
        for (int64_t block = own.begin; block < own.end; ++block) {
          scheme_.gradient(part, tiles.share(block, blocks), of_x, of_y, block > own.begin,
                           rooms + share * room);
        }
      }
      if (blocks > 1) {
#pragma omp for schedule(static)
        for (int64_t output = 0; output < outputs_; ++output) {
          kernel_.add_up(sums, parts, count, output, call.filters);
        }
      }
    }
  }

 private:
  int64_t points_bytes(int64_t each) const { return scheme_.points * point_bytes(each); }
  int64_t panel_bytes() const { return points_bytes(width_ * row_bytes_); }

  Filters filters_of(const Source& source) const {
    const auto& [address, stored, strides] = source;
    void* const data = reinterpret_cast<void*>(address);
    return {data, stored, outputs_, inputs_, {strides[0], strides[1], strides[2]}};
  }

  ConvCall call_of(uintptr_t x, const Shape& x_shape, uintptr_t y, const Shape& y_shape,
                   const Source& source) const {
    return {{reinterpret_cast<void*>(x), x_shape[2], x_shape[3], inputs_},
            {reinterpret_cast<void*>(y), y_shape[2], y_shape[3], outputs_},
            divide_up(y_shape[2], scheme_.tile_side),
            divide_up(y_shape[3], scheme_.tile_side),
            nullptr,
            filters_of(source),
            nullptr};
  }

  const MatrixKernels& kernel_;
  const SchemeKernels& scheme_;
  const int64_t outputs_, inputs_, width_;
  const Range panels_;
  const int64_t row_bytes_;
};

using TokenSource = std::array<int64_t, 4>;  // address, count, and the two strides

void attend(int set, const std::array<TokenSource, 4>& operands, int64_t samples, int64_t heads,
            int64_t depth, int threads) {
  const MatrixKernels& kernel = kernels_for(set);
  const auto tokens = [&](int index) {
    const auto& [address, count, per_sample, per_token] = operands[index];
    return Tokens{reinterpret_cast<void*>(address), count, per_sample, per_token};
  };
  const AttentionCall call{tokens(0), tokens(1), tokens(2), tokens(3), heads, depth};
  const int64_t room = kernel.attention_bytes(call), count = call.queries.count;
  const int64_t blocks = divide_up(count, kQueryBlock);
  char* const rooms = scratch(threads * room);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int share = 0; share < threads; ++share) {
    const Range pieces = Range{0, samples * heads * blocks}.share(share, threads);
    pieces.by_runs_of(blocks, [&](int64_t head, Range own) {
      const Range queries{own.begin * kQueryBlock, std::min(count, own.end * kQueryBlock)};
      kernel.attend(call, head / heads, head % heads, queries, rooms + share * room);
    });
  }
}

}  // namespace

void define_convolution(py::module_ module) {
  py::class_<Layer>(module, "Layer", py::module_local())
      .def(py::init<int, size_t, int64_t, int64_t>())
      .def_property_readonly("packed_bytes", &Layer::packed_bytes)
      .def("pack", &Layer::pack, Unlocked())
      .def("convolve", &Layer::convolve, Unlocked())
      .def("gradient", &Layer::gradient, Unlocked());
  module.def("attend", attend, Unlocked());
  module.def("scratch_bytes", [] { return kept.capacity() * sizeof(Line); });
  module.def("advise_huge_pages", [](uintptr_t at, size_t n) { advise_huge_pages((void*)at, n); });
}

}  // namespace dvdp
