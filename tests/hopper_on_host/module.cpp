#include "hopper_conv.h"

// float16 differs only in instructions that the stand-ins replace.
template <>
cudaError_t dvdp::hopper::launch<__half>(const Conv&, const Launch&) {
  return cudaErrorInvalidConfiguration;
}

#define DVDP_ELEMENT __nv_bfloat16
#include "hopper_conv.cu"
#include "hopper_module.cpp"
