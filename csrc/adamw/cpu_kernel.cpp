// The passes of call.h, compiled once for each instruction set.
#include "call.h"
#include "../common/lanes.h"

namespace dvdp {
namespace {

// In values. The processor's own prefetcher stops at the end of each page.
constexpr int64_t kAhead = 512;

template <class Element>
float row_norm(const Element* row) {
  Floats sums[4] = {};
  for (int64_t i = 0; i < kAdamRow; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part) {
      __builtin_prefetch(row + i + part * kLanes + 4 * kAhead);
      const Floats values = load_lanes(row + i + part * kLanes);
      sums[part] += values * values;
    }
  }
  const Floats lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return std::sqrt(across_lanes(lanes, [](Floats a, Floats b) { return a + b; })[0]);
}

template <class Element>
void run(const AdamCall call, int64_t first_row, int64_t last_row) {
  const auto* const gradients = static_cast<const Element*>(call.gradient);
  if (!call.scalars) {
    for (int64_t row = first_row; row < last_row; ++row) {
      call.row_norms[row] = row_norm(gradients + row * kAdamRow);
    }
    return;
  }
  const AdamScalars scalars = *call.scalars;
  if (scalars.skipped) return;
  for (int64_t i = first_row * kAdamRow; i < last_row * kAdamRow; i += kLanes) {
    const auto read = [&](const auto* from) {
      __builtin_prefetch(from + i + kAhead);
      return load_lanes(from + i);
    };
    const Floats gradient = read(gradients) * scalars.gradient_gain;
    Floats mean = read(call.mean), square = read(call.square), ema = read(call.ema);
    mean = (1 - call.mean_rate) * mean + call.mean_rate * gradient;
    square = (1 - call.square_rate) * square + call.square_rate * gradient * gradient;
    const Floats deviation = square_root(square) * scalars.deviation_gain + call.eps;
    const Floats weights = read(call.weights) * call.shrink - scalars.step_size * mean / deviation;
    ema += scalars.ema_rate * (weights - ema);
    store_lanes(call.mean + i, mean), store_lanes(call.square + i, square);
    store_lanes(call.weights + i, weights), store_lanes(call.ema + i, ema);
  }
}

}  // namespace

__attribute__((flatten)) void DVDP_KERNEL(const AdamCall& call, int64_t first_row,
                                          int64_t last_row) {
  if (call.dtype == DType::Float32) return run<float>(call, first_row, last_row);
  if (call.dtype == DType::BFloat16) return run<BFloat16>(call, first_row, last_row);
  run<Float16>(call, first_row, last_row);
}

}  // namespace dvdp
