// dvdp_kernels._band_cuda: launches on the device and stream that torch names.
#include "../common/cuda_device.h"
#include "cuda_kernel.h"
#include "plan.h"

namespace dvdp {

static void launch(const Plan& plan, py::handle tensors, py::handle gains, const py::tuple& results,
                   int device, uintptr_t stream) {
  const Call call = plan.bind(tensors, gains, results);
  const DeviceGuard guard(device);
  with_resampling(call, [&](auto kind) {
    check(launch_kernel<decltype(kind)::value>(call, reinterpret_cast<cudaStream_t>(stream)));
  });
}

}  // namespace dvdp

PYBIND11_MODULE(_band_cuda, module) {
  dvdp::Plan::define(module, dvdp::launch);
  module.def("probe", [] { dvdp::check(dvdp::probe_kernels()); });
}
