// What the families' parts of dvdp_kernels._cpu share. They take addresses that Python has checked.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <vector>

#include "huge_pages.h"

namespace dvdp {

namespace py = pybind11;
using Unlocked = py::call_guard<py::gil_scoped_release>;
using Definition = void(py::module_ module);
Definition define_band, define_group_norm, define_convolution, define_adamw;

// Each includes those before it. CMakeLists.txt compiles the kernels for each.
enum InstructionSet : int { Baseline, Avx2, Avx512, Avx512Bf16 };

#ifdef __x86_64__
#define DVDP_BUILD_FOR(set, stem) \
  (set >= Avx512 ? stem##_avx512 : set == Avx2 ? stem##_avx2 : stem##_baseline)
#else
#define DVDP_BUILD_FOR(set, stem) stem##_baseline
#endif

template <class... Pointers>
void point_at(const uintptr_t* addresses, Pointers&... pointers) {
  ((pointers = reinterpret_cast<Pointers>(*addresses++)), ...);
}

}  // namespace dvdp
