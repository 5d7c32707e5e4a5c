// The fused group normalisation that ops/group_norm/reference.py defines, for CPUs.
// An image is dense. A channels-last one has a row for each pixel, and a planar one has a plane of
// `pixels` values for each channel.
#pragma once

#include <cmath>

#include "../common/element.h"

namespace dvdp {

// A value for each channel, or with a stride for each channel of each sample.
struct NormOperand {
  const float* data;
  int64_t stride;

  DVDP_INLINE const float* of(int64_t sample) const { return data + sample * stride; }
};

struct NormStatistics {
  float mean, inverse_std;

  // From the mean of a group's values less `origin`, and that of their squares.
  static DVDP_INLINE NormStatistics about(double origin, double mean, double square, double eps) {
    const double variance = square - mean * mean;
    return {float(origin + mean), float(1 / std::sqrt((variance < 0 ? 0 : variance) + eps))};
  }
};

// What backward adds up for each channel of each sample: the total's gradient, and the gradient
// before the activation, alone and times the normal values.
enum NormSum : int { Through, Alone, TimesNormal, NormSums };

// Pointers are null for what is absent. x, residual, x_bias and x_grad have `own` channels.
struct NormCall {
  DType dtype;
  bool planar, silu;
  int64_t samples, pixels, own, channels, groups;
  uint32_t drop_below;
  float keep_gain;
  double eps;
  const void *x, *residual, *skip, *y_grad, *sum_grad;
  NormOperand x_bias, gain, lift;  // Before the activation, the result is normal·gain + lift.
  const uint64_t* dropout_seed;
  void *y, *total, *x_grad, *skip_grad;
  float *statistics, *sums;
  int64_t from, to;  // the channels that a pass over rows covers

  // The length of a per-channel table, with room for a whole vector from any channel.
  DVDP_INLINE int64_t padded() const { return (channels + 31) / 16 * 16; }

  // What is normalised, and a bias that it still lacks, if any: a total holds x_bias already.
  DVDP_INLINE const void* source() const { return total ? total : x; }
  DVDP_INLINE const float* lacking(int64_t n) const {
    return total || !x_bias.data ? nullptr : x_bias.of(n);
  }

  DVDP_INLINE void keep(int64_t n, int64_t first, int64_t end, NormStatistics found) const {
    if (!statistics) return;
    float *const means = statistics + 2 * n * channels, *const inverse_stds = means + channels;
    for (int64_t c = first; c < end; ++c)
      means[c] = found.mean, inverse_stds[c] = found.inverse_std;
  }
  DVDP_INLINE NormStatistics kept(int64_t n, int64_t c) const {
    return {statistics[2 * n * channels + c], statistics[(2 * n + 1) * channels + c]};
  }
  DVDP_INLINE float* sum(NormSum which, int64_t n) const {
    return sums + (n * NormSums + which) * padded();
  }
};

enum class NormPass {
  Measure,          // makes the total; sums: the first row, and two moments about it
  Apply,            // makes y
  MeasureGradient,  // sums: the gradient before the activation, alone and times x − Centre
  ApplyGradient,    // makes x_grad, skip_grad and y; sums: the total's gradient
  WholeGroups,      // all of a planar call; it takes no tables and leaves no sums
};

// The per-channel tables of one channels-last sample, which are the `Terms` of strip.h.
enum NormTable : int { Centre, Gain, Lift, Plain, Along, NormTables };
constexpr int kSpanSums = 3;

// One pass from `begin` to `end`, which count through all samples: over rows within one sample, or
// over whole groups.
using NormKernel = void(const NormCall& call, NormPass pass, int64_t begin, int64_t end,
                        const float* tables, float* sums);
NormKernel group_norm_baseline, group_norm_avx2, group_norm_avx512;

}  // namespace dvdp
