// The passes of group normalisation, compiled once for each instruction set.
#include "channels_last.h"
#include "planar.h"

namespace dvdp {
namespace {

template <class Element, bool Active>
void run(const NormCall& call, NormPass pass, int64_t begin, int64_t end, const float* tables,
         float* sums) {
  using P = NormPass;
  if (pass == P::WholeGroups) {
    if (call.y_grad) return whole_groups<Element, Active, true>(call, begin, end);
    return whole_groups<Element, Active, false>(call, begin, end);
  }
  if (pass == P::Measure) return measure<Element>(call, begin, end, sums);
  if (pass == P::Apply)
    return transform_rows<Element, P::Apply, Active>(call, begin, end, tables, sums);
  if (pass == P::MeasureGradient) {
    return transform_rows<Element, P::MeasureGradient, Active>(call, begin, end, tables, sums);
  }
  transform_rows<Element, P::ApplyGradient, Active>(call, begin, end, tables, sums);
}

template <class Element>
NormKernel* kernel_for(const NormCall& call) {
  return call.silu || call.dropout_seed ? run<Element, true> : run<Element, false>;
}

}  // namespace

void DVDP_KERNEL(const NormCall& call, NormPass pass, int64_t begin, int64_t end,
                 const float* tables, float* sums) {
  NormKernel* const kernel = call.dtype == DType::Float32    ? kernel_for<float>(call)
                             : call.dtype == DType::BFloat16 ? kernel_for<BFloat16>(call)
                                                             : kernel_for<Float16>(call);
  kernel(call, pass, begin, end, tables, sums);
}

}  // namespace dvdp
