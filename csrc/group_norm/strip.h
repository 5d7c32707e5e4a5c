// The arithmetic of group normalisation on a strip: a few vectors that share their tables.
#pragma once

#include <algorithm>

#include "../common/lanes.h"
#include "call.h"

#define DVDP_ALWAYS __attribute__((always_inline))
// In one large function, the compiler would keep the loops' sums in memory.
#define DVDP_APART __attribute__((noinline, flatten))

namespace dvdp {
namespace {

constexpr int64_t kStrip = 16;  // vectors, at most

// A vector's count of elements. That of a whole one is a constant.
using Whole = std::integral_constant<int64_t, kLanes>;

template <class Element, class Count>
DVDP_INLINE Floats load(const Element* from, Count count) {
  if (count == kLanes) return load_lanes(from);
  Element some[kLanes] = {};
  memcpy(some, from, count * sizeof(Element));
  return load_lanes(some);
}

template <class Element, class Count>
DVDP_INLINE void store(Element* to, Floats value, Count count) {
  if (count == kLanes) return store_lanes(to, value);
  store_some(to, as_stored(to, value), int(count));
}

template <class Element>
DVDP_INLINE Element* typed(const void* image) {
  return static_cast<Element*>(const_cast<void*>(image));
}

// Positions are counted with the channels innermost, whatever the layout.
class Dropout {
 public:
  explicit Dropout(const NormCall& call)
      : on_(call.dropout_seed), below_(int32_t(call.drop_below)), gain_(call.keep_gain) {
    const uint64_t seed = on_ ? *call.dropout_seed : 0;
    const uint32_t lane_step = call.planar ? uint32_t(call.channels) : 1;
    salt_ = uint32_t(seed) * 0x61C88647u + uint32_t(seed >> 32) * 0x2545F491u;
    vector_step_ = uint32_t(call.channels) * (call.planar ? kLanes : 1);
    for (int lane = 0; lane < kLanes; ++lane) start_[lane] = salt_ + lane * lane_step;
  }

  // Of vector `i` in the strip that starts at `position`.
  DVDP_INLINE Floats operator()(Floats value, int64_t position, int64_t i) const {
    if (!on_) return value;
    Words bits = start_ + (uint32_t(position) + uint32_t(i) * vector_step_);
    bits = (bits ^ bits >> 16) * 0x21F0AAADu ^ salt_;
    bits = (bits ^ bits >> 15) * 0x735A2D97u;
    return Ints(bits >> 8) >= below_ ? value * gain_ : 0.f;
  }

 private:
  bool on_;
  int32_t below_;
  float gain_;
  uint32_t salt_, vector_step_;
  Words start_;
};

// With offset = x − centre, z = offset·gain + lift, and the total's gradient is
// gain·z_grad − plain − along·offset.
struct Terms {
  Floats centre, gain, lift, plain, along;
};

// A `Part` reads and writes one image's vectors by their number, and is false if that is absent.
template <class Part>
struct Strip {
  Part x, y, y_grad, sum_grad, x_grad;
  int64_t length, position;
};

// Any pass but Measure. It adds the gradient that it finds to `plain`, and that times the offsets
// to `along`. Only an `Active` call has SiLU or dropout.
template <class Element, NormPass pass, bool Active, class Part>
DVDP_INLINE void transform(const Strip<Part> strip, const Terms terms, bool silu,
                           const Dropout& drop, Floats& plain, Floats& along) {
  const auto offset = [&](int64_t i) DVDP_ALWAYS { return strip.x.read(i) - terms.centre; };
  const auto linear = [&](int64_t i) DVDP_ALWAYS { return offset(i) * terms.gain + terms.lift; };
  [[maybe_unused]] Floats z[kStrip], work[kStrip];
  if constexpr (Active) {
    // One long chain for each vector would fill the processor's window, so these are short loops.
    for (int64_t i = 0; i < strip.length; ++i) {
      z[i] = linear(i);
      // The limit keeps all products normal.
      work[i] = limited(z[i] * -1.44269504f, 64.f);
    }
    if (silu) {
      for (int64_t i = 0; i < strip.length; ++i) work[i] = 1.f + exp2_lanes<Element>(work[i]);
      for (int64_t i = 0; i < strip.length; ++i) {
        const Floats gate = z[i] < -44.f ? 0.f : 1.f / work[i];
        z[i] *= gate;
        if (pass != NormPass::Apply) work[i] = gate + z[i] * (1.f - gate);
      }
    }
  }
  if (pass == NormPass::Apply || (pass == NormPass::ApplyGradient && strip.y)) {
    for (int64_t i = 0; i < strip.length; ++i) {
      strip.y.write(i, Active ? drop(z[i], strip.position, i) : linear(i));
    }
  }
  if constexpr (pass == NormPass::Apply) return;

  Floats sum{}, sum_along{};
  for (int64_t i = 0; i < strip.length; ++i) {
    Floats grad = strip.y_grad.read(i);
    if constexpr (Active) grad = drop(silu ? grad * work[i] : grad, strip.position, i);
    if constexpr (pass == NormPass::ApplyGradient) {
      grad = grad * terms.gain - terms.plain - offset(i) * terms.along;
      if (strip.sum_grad) grad += strip.sum_grad.read(i);
      strip.x_grad.write(i, grad);
    } else {
      sum_along += grad * offset(i);
    }
    sum += grad;
  }
  plain += sum, along += sum_along;
}

}  // namespace
}  // namespace dvdp
