// What the CUDA modules share on the host: errors, and the current device.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace dvdp {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

// This runtime and torch's share the driver's current context, so it must be put back.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

}  // namespace dvdp
