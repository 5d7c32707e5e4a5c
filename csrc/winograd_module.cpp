// dvdp_kernels._winograd: takes addresses that dvdp_kernels/winograd.py has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <vector>

#include "huge_pages.h"
#include "winograd.h"

namespace dvdp {
namespace {

// A block's transformed tiles and its sums should stay in a core's own cache.
constexpr int64_t kBlockBytes = 768 << 10, kFewestTiles = 24, kMostTiles = 96;

// Those that this processor can run.
std::map<std::string, const Winograd*> usable_kernels() {
  std::map<std::string, const Winograd*> kernels;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    kernels["avx2"] = &winograd_avx2;
  }
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq")) {
    kernels["avx512"] = &winograd_avx512;
#ifdef DVDP_AVX512BF16
    if (__builtin_cpu_supports("avx512bf16")) kernels["avx512bf16"] = &winograd_avx512bf16;
#endif
  }
#endif
  return kernels;
}

const auto kKernels = usable_kernels();

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

void pack(const std::string& name, uintptr_t weight, bool is_float, int64_t outputs, int64_t inputs,
          const std::array<int64_t, 4>& strides, uintptr_t address, int threads) {
  const Winograd& kernel = *kKernels.at(name);
  Filters filters{reinterpret_cast<const void*>(weight), is_float, inputs, outputs, {}};
  std::copy(strides.begin(), strides.end(), filters.strides);
  void* const packed = reinterpret_cast<void*>(address);
  const int64_t panels = outputs / kernel.panel_width(outputs);
#pragma omp parallel for num_threads(threads) schedule(static) if (panels > 1)
  for (int64_t panel = 0; panel < panels; ++panel) kernel.pack(filters, panel, packed);
}

void convolve(const std::string& name, uintptr_t x, uintptr_t packed, uintptr_t y,
              const std::array<int64_t, 4>& shape, int64_t outputs, int threads) {
  const Winograd& kernel = *kKernels.at(name);
  ConvCall call{shape[0], shape[2], shape[3], shape[1], outputs};
  call.x = reinterpret_cast<const void*>(x), call.packed = reinterpret_cast<const void*>(packed);
  call.y = reinterpret_cast<void*>(y);
  const int64_t width = kernel.panel_width(outputs), panels = outputs / width, tiles = call.tiles();
  const int64_t x_bytes = call.inputs * kernel.element_size, sum_bytes = width * sizeof(float);
  const int64_t fitting = kBlockBytes / kPoints / (x_bytes + sum_bytes);
  int64_t blocks = divide_up(tiles, std::clamp(fitting, kFewestTiles, kMostTiles));
  blocks = std::max(blocks, std::min(divide_up(threads, panels), tiles));
  const int64_t most = divide_up(tiles, blocks), pieces = blocks * panels;
  const int64_t lines = kPoints * (point_bytes(most, x_bytes) + point_bytes(most, sum_bytes)) / 64;
  advise_huge_pages(call.y, tiles * 4 * outputs * kernel.element_size);

  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> kept;
  kept.resize(std::max<size_t>(kept.size(), threads * lines));
  Line* const rooms = kept.data();

  // Threads that share a block each transform its tiles, and so read no filter twice.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int share = 0; share < threads; ++share) {
    const int64_t begin = pieces * share / threads, end = pieces * (share + 1) / threads;
    for (int64_t piece = begin; piece < end;) {
      const int64_t block = piece / panels, stop = std::min(end, (block + 1) * panels);
      const int64_t first = tiles * block / blocks, count = tiles * (block + 1) / blocks - first;
      kernel.convolve(call, first, count, piece % panels, stop - block * panels,
                      rooms + share * lines);
      piece = stop;
    }
  }
}

}  // namespace
}  // namespace dvdp

PYBIND11_MODULE(_winograd, module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;
  module.def("pack", dvdp::pack, unlocked);
  module.def("convolve", dvdp::convolve, unlocked);
  pybind11::list names;
  for (const auto& kernel : dvdp::kKernels) names.append(kernel.first);
  module.attr("KERNELS") = pybind11::tuple(names);
}
