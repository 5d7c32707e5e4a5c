// dvdp_kernels._adamw: takes addresses that dvdp_kernels/adamw_op has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string>

#include "adamw.h"
#include "instruction_sets.h"

namespace dvdp {
namespace {

// Below this many rows, waking threads costs more than it saves.
constexpr int64_t kLeastShared = 8;

void run(const AdamCall& call, int64_t rows, const std::string& name, int threads) {
  AdamKernel* const kernel = DVDP_KERNEL_NAMED(adamw, name);
  if (rows < kLeastShared) return kernel(call, 0, rows);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int share = 0; share < threads; ++share) {
    kernel(call, rows * share / threads, rows * (share + 1) / threads);
  }
}

float* floats(uintptr_t address) { return reinterpret_cast<float*>(address); }

void row_norms(int dtype, uintptr_t gradient, int64_t rows, uintptr_t norms,
               const std::string& kernel, int threads) {
  run({DType(dtype), reinterpret_cast<const void*>(gradient), floats(norms)}, rows, kernel,
      threads);
}

void update(int dtype, uintptr_t gradient, int64_t rows, const std::array<uintptr_t, 4>& state,
            uintptr_t scalars, const std::array<float, 4>& constants, const std::string& kernel,
            int threads) {
  run({DType(dtype), reinterpret_cast<const void*>(gradient), nullptr, floats(state[0]),
       floats(state[1]), floats(state[2]), floats(state[3]),
       reinterpret_cast<const AdamScalars*>(scalars), constants[0], constants[1], constants[2],
       constants[3]},
      rows, kernel, threads);
}

}  // namespace
}  // namespace dvdp

PYBIND11_MODULE(_adamw, module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;
  module.def("row_norms", dvdp::row_norms, unlocked);
  module.def("update", dvdp::update, unlocked);
}
