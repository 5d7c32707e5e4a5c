// The kernels of call.h, compiled once for each instruction set.
#include "../attention/cpu_kernel.h"
#include "convolve.h"
#include "gradient.h"

namespace dvdp {
namespace {

template <class Scheme>
constexpr SchemeKernels kernels_of(decltype(SchemeKernels::gradient) gradient = nullptr) {
  return {kPoints<Scheme>, kTaps<Scheme>,    Scheme::result.rows,
          pack<Scheme>,    convolve<Scheme>, gradient};
}

}  // namespace

const MatrixKernels DVDP_KERNEL = {
    sizeof(Element),
    panel_width,
    {kernels_of<Pointwise>(gradient<Pointwise>), kernels_of<Same>(gradient<Same>),
     kernels_of<Enlarge>(gradient<Enlarge>), kernels_of<Reduce>(gradient<Reduce>),
     kernels_of<EnlargeAdjoint>(), kernels_of<ReduceAdjoint>(), kernels_of<Wide>(gradient<Wide>)},
    add_up,
    attention_bytes,
    attend};

}  // namespace dvdp
