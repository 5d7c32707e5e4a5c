// AdamW on a CPU: shares the rows out among threads.
#include "../common/cpu_module.h"
#include "call.h"

namespace dvdp {

// Below this many rows, waking threads costs more than it saves.
constexpr int64_t kLeastShared = 8;

static void launch(int dtype, int64_t rows, const std::array<uintptr_t, 7>& addresses,
                   const std::array<float, 4>& constants, int set, int threads) {
  const auto [shrink, mean_rate, square_rate, eps] = constants;
  AdamCall call{DType(dtype), shrink, mean_rate, square_rate, eps};
  point_at(addresses.data(), call.gradient, call.row_norms, call.scalars, call.weights, call.mean,
           call.square, call.ema);
  AdamKernel* const kernel = DVDP_BUILD_FOR(set, adamw);
  if (rows < kLeastShared) return kernel(call, 0, rows);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int share = 0; share < threads; ++share) {
    kernel(call, rows * share / threads, rows * (share + 1) / threads);
  }
}

void define_adamw(py::module_ module) { module.def("launch", launch, Unlocked()); }

}  // namespace dvdp
