// dvdp_kernels._cpu: picks the instruction set and shares the rows out among threads.
#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "cpu_kernel.h"
#include "cuda_on_host.h"
#include "huge_pages.h"
#include "instruction_sets.h"
#include "plan.h"

namespace dvdp {
namespace {

struct Kernel {
  const char* name;
  RowKernel* rows;  // null for the CUDA kernel's threads
};

// Those that this processor can run, fastest first.
std::vector<Kernel> usable_kernels() {
  std::vector<Kernel> kernels;
#ifdef __x86_64__
  if (has_avx512()) kernels.push_back({"avx512", rows_avx512});
  if (has_avx2()) kernels.push_back({"avx2", rows_avx2});
#endif
  kernels.push_back({"baseline", rows_baseline});
  kernels.push_back({"cuda_on_host", nullptr});
  return kernels;
}

const std::vector<Kernel> kKernels = usable_kernels();

// Below this many blocks each, waking threads costs more than it saves.
constexpr int64_t kBlocksPerThread = 8192;

void launch(const Plan& plan, py::handle tensors, py::handle gains, py::handle out,
            py::handle second, int kernel, int most_threads) {
  const Call call = plan.bind(tensors, gains, out, second);
  RowKernel* const rows = kKernels.at(kernel).rows;
  const int64_t work =
      (int64_t(call.block_count()) << 2 * call.levels) * (call.draws_noise ? 4 : 1);
  // All threads or one: a team of another size would make OpenMP rebuild the pool that torch uses.
  const int threads = work >= 2 * kBlocksPerThread ? most_threads : 1;
  std::optional<py::gil_scoped_release> unlocked;
  if (work >= kBlocksPerThread) unlocked.emplace();
  const int64_t elements = call.block_count() * call.block_side(Out) * call.block_side(Out);
  for (int slot : {Out, Second}) {
    advise_huge_pages(call.image[slot].data, elements * element_size(call.image[Out].dtype));
  }

  if (!rows || call.image[Out].dtype == DType::Float64) return run_cuda_grid_on_host(call, threads);
  if (threads == 1) return rows(call, 0, call.rows());
  const int64_t shares = std::min<int64_t>(threads, work / kBlocksPerThread), total = call.rows();
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t share = 0; share < shares; ++share) {
    rows(call, total * share / shares, total * (share + 1) / shares);
  }
}

}  // namespace
}  // namespace dvdp

PYBIND11_MODULE(_cpu, module) {
  dvdp::Plan::define(module, dvdp::launch);
  pybind11::list names;
  for (const auto& kernel : dvdp::kKernels) names.append(kernel.name);
  module.attr("KERNELS") = pybind11::tuple(names);
}
