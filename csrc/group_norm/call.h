// The fused group normalisation that ops/group_norm/reference.py defines, for CPUs.
// An image is a dense matrix with one row per pixel.
#pragma once

#include "../common/element.h"

namespace dvdp {

// Pointers are null for what is absent. x, residual, x_bias and x_grad have `own` channels.
struct NormCall {
  DType dtype;
  int64_t samples, rows, own, channels, groups, x_bias_stride, scale_stride, shift_stride;
  bool silu;
  uint32_t drop_below;
  float keep_gain;
  double eps;
  const void *x, *residual, *skip, *y_grad, *sum_grad;
  const float *x_bias, *weight, *bias, *scale, *shift;
  const uint64_t* dropout_seed;
  void *y, *total, *x_grad, *skip_grad;
  float *statistics, *sums;

  // The length of a per-channel table, with room for a whole vector from any channel.
  int64_t padded() const { return (channels + 31) / 16 * 16; }
};

enum class NormPass {
  Measure,          // makes the total; sums: the first row, and two moments about it
  Apply,            // makes y
  MeasureGradient,  // sums: the gradient before the activation, alone and times the normal values
  ApplyGradient,    // makes x_grad, skip_grad and y; sums: the total's gradient
};

// The per-channel tables of one sample: normal = (x − Centre)·InverseStd, z = normal·Gain + Lift,
// and the total's gradient is InverseStd·(Gain·z_grad − Plain − Along·normal).
enum NormTable : int { Centre, InverseStd, Gain, Lift, Plain, Along, NormTables };
constexpr int kNormSums = 3;

// One pass over the rows from `begin` to `end`, counted through all samples and within one.
using NormKernel = void(const NormCall& call, NormPass pass, int64_t begin, int64_t end,
                        const float* tables, float* sums);
NormKernel group_norm_baseline, group_norm_avx2, group_norm_avx512;

}  // namespace dvdp
