// The kernels of winograd.h, compiled once for each instruction set.
#include "winograd_attention.h"
#include "winograd_convolve.h"
#include "winograd_gradient.h"

namespace dvdp {
namespace {

template <class Scheme>
constexpr SchemeKernels kernels_of(decltype(SchemeKernels::gradient) gradient = nullptr) {
  return {kPoints<Scheme>, kTaps<Scheme>,    Scheme::result.rows,
          pack<Scheme>,    convolve<Scheme>, gradient};
}

}  // namespace

const Winograd DVDP_KERNEL = {
    sizeof(Element),
    panel_width,
    {kernels_of<Pointwise>(gradient<Pointwise>), kernels_of<Same>(gradient<Same>),
     kernels_of<Enlarge>(gradient<Enlarge>), kernels_of<Reduce>(gradient<Reduce>),
     kernels_of<EnlargeAdjoint>(), kernels_of<ReduceAdjoint>()},
    add_up,
    attend};

}  // namespace dvdp
