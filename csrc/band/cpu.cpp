// The band ops on a CPU: shares the rows out among threads.
#include <optional>

#include "../common/cpu_module.h"
#include "plan.h"

namespace dvdp {

// Below this many blocks each, waking threads costs more than it saves.
constexpr int64_t kBlocksPerThread = 8192;

// An instruction set of -1 stands for the CUDA kernel's threads.
static void launch(const Plan& plan, py::handle tensors, py::handle gains, const py::tuple& results,
                   int set, int most_threads) {
  const Call call = plan.bind(tensors, gains, results);
  RowKernel* const rows = set < 0 ? nullptr : DVDP_BUILD_FOR(set, band);
  const int64_t work =
      (int64_t(call.block_count()) << 2 * call.levels) * (call.draws_noise ? 4 : 1);
  // All threads or one: a team of another size would make OpenMP rebuild the pool that torch uses.
  const int threads = work >= 2 * kBlocksPerThread ? most_threads : 1;
  std::optional<py::gil_scoped_release> unlocked;
  if (work >= kBlocksPerThread) unlocked.emplace();
  for (int slot = Out; slot < ImageSlots; ++slot) {
    const int64_t elements = call.block_count() * call.block_side(slot) * call.block_side(slot);
    advise_huge_pages(call.image[slot].data, elements * element_size(call.image[slot].dtype));
  }

  if (!rows || call.is_wide()) return run_cuda_grid_on_host(call, threads);
  if (threads == 1) return rows(call, 0, call.rows());
  const int64_t shares = std::min<int64_t>(threads, work / kBlocksPerThread), total = call.rows();
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t share = 0; share < shares; ++share) {
    rows(call, total * share / shares, total * (share + 1) / shares);
  }
}

void define_band(py::module_ module) { Plan::define(module, launch); }

}  // namespace dvdp
