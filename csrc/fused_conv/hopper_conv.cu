// Normalisation, SiLU, convolution, shortcut, residual and the result's moments in one kernel.
#include "hopper_load.h"
#include "hopper_multiply.h"

namespace dvdp::hopper {
namespace {

template <class Element, class Layout>
__global__ void __launch_bounds__(kThreads, 1) conv_kernel(const __grid_constant__ Conv conv) {
  Layout& shared = *reinterpret_cast<Layout*>(shared_memory());
  const int multipliers = conv.out_channels > 64 ? 2 : 1;
  let_next_kernel_start();
  if (threadIdx.x < 2 * Layout::kStages) {
    barrier_init(address(shared.matrix_ready) + threadIdx.x * kBarrierBytes, 4);
  }
  if (threadIdx.x < kHalos) {
    barrier_init(address(&shared.halo_ready[threadIdx.x]), kGroup);
    barrier_init(address(&shared.halo_free[threadIdx.x]), 4 * multipliers);
  }
  publish_to_async_units();
  __syncthreads();

  const int group = uniform(threadIdx.x / kGroup);
  if (group == 2) {
    shrink_registers<88>();
    load<Element>(conv, shared);
  } else {
    grow_registers<208>();
    if (group < multipliers) multiply_tiles<Element>(conv, shared);
  }
}

template <class Element, int Rows, int Strips>
bool launch_if(const Conv& conv, const Launch& how, cudaError_t& status) {
  using Layout = Shared<Rows, Strips>;
  if (how.rows != Rows || how.strips != Strips || (conv.splits > 1 && !Layout::kSplits)) {
    return false;
  }
  const auto kernel = conv_kernel<Element, Layout>;
  status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Layout));
  if (status != cudaSuccess) return true;
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = how.overlap;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {unsigned(conv.splits), 1, 1};
  const cudaLaunchConfig_t config = {
      dim3(conv.splits, how.blocks), dim3(kThreads), sizeof(Layout), how.stream, attributes,
      conv.splits > 1 ? 2u : 1u};
  status = cudaLaunchKernelEx(&config, kernel, conv);
  return true;
}

}  // namespace

template <class Element>
cudaError_t launch(const Conv& conv, const Launch& how) {
  cudaError_t status = cudaErrorInvalidConfiguration;
  launch_if<Element, 16, 2>(conv, how, status) || launch_if<Element, 8, 2>(conv, how, status) ||
      launch_if<Element, 4, 4>(conv, how, status) || launch_if<Element, 2, 8>(conv, how, status) ||
      launch_if<Element, 4, 2>(conv, how, status) || launch_if<Element, 4, 1>(conv, how, status);
  return status;
}

template cudaError_t launch<DVDP_ELEMENT>(const Conv&, const Launch&);

}  // namespace dvdp::hopper
