// The passes of ops/adamw over flat buffers, for CPUs.
#pragma once

#include "../common/element.h"

namespace dvdp {

constexpr int64_t kAdamRow = 4096;

// As operands.py lays them out.
struct AdamScalars {
  float gradient_gain, step_size, deviation_gain, ema_rate, skipped;
};

struct AdamCall {
  DType dtype;  // of the gradient
  float shrink, mean_rate, square_rate, eps;
  const void* gradient;
  float* row_norms;
  float *weights, *mean, *square, *ema;
  const AdamScalars* scalars;  // if null, the norms are filled and nothing is updated
};

using AdamKernel = void(const AdamCall& call, int64_t first_row, int64_t last_row);
AdamKernel adamw_baseline, adamw_avx2, adamw_avx512;

}  // namespace dvdp
