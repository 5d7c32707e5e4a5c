// dvdp_kernels._group_norm: takes addresses that dvdp_kernels/group_norm_op/cpu.py has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string>

#include "group_norm.h"
#include "instruction_sets.h"

namespace dvdp {
namespace {

void launch(int dtype, const std::array<int64_t, 7>& sizes, bool silu, uint32_t drop_below,
            float keep_gain, double eps, const std::array<uintptr_t, 17>& addresses,
            const std::string& kernel, int threads) {
  NormCall call{DType(dtype), sizes[0], sizes[1], sizes[2],   sizes[3],  sizes[4],
                sizes[5],     sizes[6], silu,     drop_below, keep_gain, eps};
  const uintptr_t* next = addresses.data();
  const auto take = [&](auto*&... pointers) {
    ((pointers = reinterpret_cast<std::remove_reference_t<decltype(pointers)>>(*next++)), ...);
  };
  take(call.x, call.residual, call.skip, call.x_bias, call.weight, call.bias, call.scale,
       call.shift, call.dropout_seed, call.statistics, call.total, call.sums, call.y_grad,
       call.sum_grad, call.x_grad, call.skip_grad, call.y);
  run_group_norm(call, DVDP_KERNEL_NAMED(norm, kernel), threads);
}

}  // namespace
}  // namespace dvdp

PYBIND11_MODULE(_group_norm, module) {
  module.def("launch", dvdp::launch, pybind11::call_guard<pybind11::gil_scoped_release>());
}
