// A call's metadata, fixed once from Python, and the binding of its operands at each launch.
// The modules are private: dvdp_kernels checks the operands before it makes a plan.
#pragma once

#include <pybind11/pybind11.h>

#include <cmath>

#include "../common/address.h"
#include "call.h"

namespace dvdp {

class Plan {
 public:
  // Each of `images` is None or (dtype, *strides). Each of `gain_strides` is None or a pair.
  // `key` is "none", "host", "shared" or "per sample".
  Plan(int resampling, int levels, double x_scale, py::tuple blocks, py::list images,
       py::list gain_strides, const std::string& key) {
    call_.resampling = Resampling(resampling), call_.levels = levels;
    call_.x_scale = x_scale, call_.narrow_x_scale = float(x_scale);
    call_.blocks = axes<uint32_t>(blocks, 0), call_.even_rows = true;
    for (int slot = 0; slot < ImageSlots; ++slot) {
      if (images[slot].is_none()) continue;
      const py::tuple image = images[slot];
      call_.image[slot] = {nullptr, DType(image[0].cast<int>()), axes<int64_t>(image, 1)};
      const Axes<int64_t>& stride = call_.image[slot].stride;
      const int64_t plane = call_.blocks.row * call_.block_side(slot) * stride.row;
      call_.even_rows &= (call_.blocks.plane == 1 || stride.plane == plane) &&
                         (call_.blocks.sample == 1 || stride.sample == plane * call_.blocks.plane);
    }
    for (int slot = 0; slot < GainSlots; ++slot) {
      int32_t* stride = call_.gain_stride[slot];
      stride[0] = stride[1] = -1;
      if (gain_strides[slot].is_none()) continue;
      const py::tuple pair = gain_strides[slot];
      call_.gain_slots |= 1u << slot;
      for (int i = 0; i < 2; ++i) stride[i] = pair[i].cast<int32_t>();
    }
    call_.draws_noise = key != "none", call_.key.per_sample = key == "per sample";
    key_on_host_ = key == "host";
  }

  // `tensors` and `gains` are the tuples of dvdp_kernels/ops/band/operands.py.
  Call bind(py::handle tensors, py::handle gains, const py::tuple& results) const {
    Call call = call_;
    for (int slot = X; slot < Out; ++slot) call.image[slot].data = address(item(tensors, slot));
    for (int i = 0; i < int(results.size()); ++i)
      call.image[Out + i].data = address(item(results, i));
    if (call.draws_noise) {
      const auto* words = static_cast<const uint64_t*>(address(item(tensors, Out)));
      if (key_on_host_) {
        call.key.seed = words[0], call.key.stream = words[1];
      } else {
        call.key.data = words;
      }
    }
    for (int slot = 0; slot < GainSlots; ++slot) {
      if (!call.has_gain(slot)) continue;
      for (int i = 0; i < 2; ++i) {
        PyObject* value = item(item(gains, slot), i);
        Scalar& scalar = call.gain[slot][i];
        if (call.gain_stride[slot][i] >= 0) {
          scalar.data = address(value);
        } else if (call.is_wide()) {
          scalar.wide = PyFloat_AS_DOUBLE(value);
        } else {
          scalar.narrow = float(PyFloat_AS_DOUBLE(value));
        }
      }
    }
    return call;
  }

  template <class Launch>
  static void define(py::module_& module, Launch launch) {
    py::class_<Plan>(module, "Plan", py::module_local())
        .def(py::init<int, int, double, py::tuple, py::list, py::list, const std::string&>())
        .def("launch", launch);
  }

 private:
  template <class Int>
  static Axes<Int> axes(const py::tuple& values, int first) {
    const auto at = [&](int i) { return values[first + i].cast<Int>(); };
    return {at(0), at(1), at(2), at(3), at(4)};
  }

  Call call_{};
  bool key_on_host_;
};

}  // namespace dvdp
