// The CUDA kernels, compiled once for each resampling so that the build runs in parallel.
#pragma once

#include <cuda_runtime_api.h>

#include "call.h"

namespace dvdp {

template <Resampling Kind>
cudaError_t launch_kernel(const Call& call, cudaStream_t stream);

// Whether the driver can load this build's kernels on the current device.
cudaError_t probe_kernels();

}  // namespace dvdp
