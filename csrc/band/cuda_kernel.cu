#include "cuda_kernel.h"
#include "cuda_thread.h"

namespace dvdp {

template <class Tile, class Variant>
__global__ void __launch_bounds__(kMostThreads, 4)
    band_sum_kernel(const __grid_constant__ Call call, const __grid_constant__ Grid grid) {
  // Spare threads repeat the last tile, so that every warp is whole when it trades stores.
  run_thread<Tile, Variant>(call, grid,
                            min(blockIdx.x * blockDim.x + threadIdx.x, grid.threads - 1));
}

template <Resampling Kind>
cudaError_t launch_kernel(const Call& call, cudaStream_t stream) {
  choose_tile<Kind>(call, [&](auto tile, auto variant) {
    using Tile = typename decltype(tile)::type;
    const Grid grid(call, Tile::kColumns, Tile::kChannels);
    // Smaller thread blocks share a small call more evenly among the multiprocessors.
    const uint32_t threads = grid.threads < 1 << 16 ? kMostThreads / 2 : kMostThreads;
    band_sum_kernel<Tile, typename decltype(variant)::type>
        <<<(grid.threads + threads - 1) / threads, threads, 0, stream>>>(call, grid);
  });
  return cudaGetLastError();
}

template cudaError_t launch_kernel<Resampling::DVDP_RESAMPLING>(const Call&, cudaStream_t);

#ifdef DVDP_WITH_PROBE
cudaError_t probe_kernels() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(
      &attributes, band_sum_kernel<StridedTile<Resampling::DVDP_RESAMPLING, float>, AnyCall>);
}
#endif

}  // namespace dvdp
