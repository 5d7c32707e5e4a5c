#include "cuda_thread.h"

namespace dvdp {

void run_cuda_grid_on_host(const Call& call, [[maybe_unused]] int threads) {
  with_resampling(call, [&](auto kind) {
    choose_tile<decltype(kind)::value>(call, [&](auto tile, auto variant) {
      using Tile = typename decltype(tile)::type;
      const Grid grid(call, Tile::kColumns, Tile::kChannels);
#pragma omp parallel for num_threads(threads) if (threads > 1)
      for (uint32_t thread = 0; thread < grid.threads; ++thread) {
        run_thread<Tile, typename decltype(variant)::type>(call, grid, thread);
      }
    });
  });
}

}  // namespace dvdp
