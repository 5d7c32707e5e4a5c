// dvdp_kernels._cpu: every family's CPU kernels, and the one choice of instruction set.
#include "cpu_module.h"

static dvdp::InstructionSet best_instruction_set() {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  const bool avx512 = HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq");
#ifdef DVDP_AVX512BF16
  if (avx512 && HAS("avx512bf16")) return dvdp::Avx512Bf16;
#endif
  if (HAS("avx2") && HAS("fma")) return avx512 ? dvdp::Avx512 : dvdp::Avx2;
#endif
  return dvdp::Baseline;
}

PYBIND11_MODULE(_cpu, module) {
  module.attr("BEST_INSTRUCTION_SET") = int(best_instruction_set());
  dvdp::define_band(module.def_submodule("band"));
  dvdp::define_group_norm(module.def_submodule("group_norm"));
  dvdp::define_convolution(module.def_submodule("convolution"));
  dvdp::define_adamw(module.def_submodule("adamw"));
}
