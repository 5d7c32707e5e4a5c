// The passes of group normalisation, compiled once for each instruction set.
#include "cpu_lanes.h"
#include "group_norm.h"

namespace dvdp {
namespace {

using Whole = std::integral_constant<int64_t, kLanes>;

// Calls `use(channel, count)` for each vector. The count of a whole one is a constant.
template <class Use>
DVDP_INLINE void each_vector(int64_t begin, int64_t end, Use&& use) {
  for (; begin + kLanes <= end; begin += kLanes) use(begin, Whole{});
  if (begin < end) use(begin, end - begin);
}

template <class Element>
DVDP_INLINE Floats load(const Element* from, Whole) {
  return load_lanes(from);
}

template <class Element>
DVDP_INLINE Floats load(const Element* from, int64_t count) {
  Element some[kLanes] = {};
  memcpy(some, from, count * sizeof(Element));
  return load_lanes(some);
}

template <class Element>
DVDP_INLINE void store(Element* to, Floats value, Whole) {
  store_lanes(to, value);
}

template <class Element>
DVDP_INLINE void store(Element* to, Floats value, int64_t count) {
  store_some(to, as_stored(to, value), int(count));
}

template <class Count>
DVDP_INLINE void add_to(float* sums, Floats value, Count count) {
  store(sums, load_lanes(sums) + value, count);
}

DVDP_INLINE Floats sigmoid(Floats z) {
  // e⁻ᶻ = 2ⁿ·2ᶠ with |f| ≤ ½. The limits keep all products normal, and let NaN through.
  Floats power = z * -1.44269504f;
  power = power > 64.f ? 64.f : power;
  power = power < -64.f ? -64.f : power;
  const Floats shifted = power + 0x1.8p23f;
  const Floats f = power - (shifted - 0x1.8p23f);
  Floats series = f * 1.5403530e-4f + 1.3333558e-3f;
  series = ((series * f + 9.6181291e-3f) * f + 5.5504109e-2f) * f + 0.24022651f;
  series = (series * f + 0.69314718f) * f + 1.f;
  const Floats gate = 1.f / (1.f + series * Floats((Words(shifted) + 127u) << 23));
  return z < -44.f ? 0.f : gate;
}

class Dropout {
 public:
  explicit Dropout(const NormCall& call)
      : on_(call.dropout_seed), below_(int32_t(call.drop_below)), gain_(call.keep_gain) {
    const uint64_t seed = on_ ? *call.dropout_seed : 0;
    salt_ = uint32_t(seed) * 0x61C88647u + uint32_t(seed >> 32) * 0x2545F491u;
    for (int lane = 0; lane < kLanes; ++lane) start_[lane] = salt_ + lane;
  }

  DVDP_INLINE Floats operator()(Floats value, int64_t position) const {
    if (!on_) return value;
    Words bits = start_ + uint32_t(position);
    bits = (bits ^ bits >> 16) * 0x21F0AAADu ^ salt_;
    bits = (bits ^ bits >> 15) * 0x735A2D97u;
    return Ints(bits >> 8) >= below_ ? value * gain_ : 0.f;
  }

 private:
  bool on_;
  int32_t below_;
  float gain_;
  uint32_t salt_;
  Words start_;
};

#define DVDP_VECTOR [&](int64_t c, auto count) __attribute__((always_inline))

template <class Element>
void measure(const NormCall call, int64_t begin, int64_t end, float* sums) {
  const int64_t own = call.own, channels = call.channels, padded = call.padded();
  for (int64_t row = begin; row < end; ++row) {
    const Element* values = static_cast<const Element*>(call.x) + row * own;
    if (call.total) {
      Element* const total = static_cast<Element*>(call.total) + row * channels;
      const auto* residual = static_cast<const Element*>(call.residual);
      each_vector(
          0, own, DVDP_VECTOR {
            Floats sum = load(values + c, count);
            if (call.x_bias) sum += load(call.x_bias + c, count);
            if (residual) sum += load(residual + row * own + c, count);
            store(total + c, sum, count);
          });
      if (call.skip) {
        const Element* skip = static_cast<const Element*>(call.skip) + row * (channels - own);
        memcpy(total + own, skip, (channels - own) * sizeof(Element));
      }
      values = total;
    }
    if (row == begin) {
      each_vector(
          0, channels, DVDP_VECTOR { store(sums + c, load(values + c, count), count); });
    }
    each_vector(
        0, channels, DVDP_VECTOR {
          const Floats offset = load(values + c, count) - load_lanes(sums + c);
          add_to(sums + padded + c, offset, count);
          add_to(sums + 2 * padded + c, offset * offset, count);
        });
  }
}

// The other three passes, which all start from the normalised values.
template <class Element, NormPass pass>
void transform(const NormCall call, int64_t begin, int64_t end, const float* tables, float* sums) {
  const int64_t channels = call.channels, padded = call.padded();
  const auto* const x = static_cast<const Element*>(call.total ? call.total : call.x);
  const auto* const y_grad = static_cast<const Element*>(call.y_grad);
  const auto* const sum_grad = static_cast<const Element*>(call.sum_grad);
  auto* const y = static_cast<Element*>(call.y);
  const Dropout drop(call);

  const auto segment = [&](int64_t row, int64_t first, int64_t last, void* x_grad) {
    each_vector(
        first, last, DVDP_VECTOR {
          const auto table = [&](NormTable name) { return load_lanes(tables + name * padded + c); };
          const int64_t at = row * channels + c;
          const Floats normal = (load(x + at, count) - table(Centre)) * table(InverseStd);
          Floats z = normal * table(Gain) + table(Lift), slope = Floats{} + 1.f;
          if (call.silu) {
            const Floats gate = sigmoid(z);
            z *= gate;
            slope = gate + z * (1.f - gate);
          }
          if (pass != NormPass::MeasureGradient && y) store(y + at, drop(z, at), count);
          if constexpr (pass == NormPass::Apply) return;

          Floats grad = drop(load(y_grad + at, count) * slope, at);
          if constexpr (pass == NormPass::MeasureGradient) {
            add_to(sums + padded + c, grad, count);
            add_to(sums + 2 * padded + c, grad * normal, count);
          } else {
            grad = (grad * table(Gain) - table(Plain) - normal * table(Along)) * table(InverseStd);
            if (sum_grad) grad += load(sum_grad + at, count);
            store(static_cast<Element*>(x_grad) + row * (last - first) + (c - first), grad, count);
            add_to(sums + c, grad, count);
          }
        });
  };
  const int64_t own = pass == NormPass::ApplyGradient ? call.own : channels;
  for (int64_t row = begin; row < end; ++row) {
    segment(row, 0, own, call.x_grad);
    if (own < channels) segment(row, own, channels, call.skip_grad);
  }
}

template <class Element>
void run(const NormCall& call, NormPass pass, int64_t begin, int64_t end, const float* tables,
         float* sums) {
  switch (pass) {
    case NormPass::Measure:
      return measure<Element>(call, begin, end, sums);
    case NormPass::Apply:
      return transform<Element, NormPass::Apply>(call, begin, end, tables, sums);
    case NormPass::MeasureGradient:
      return transform<Element, NormPass::MeasureGradient>(call, begin, end, tables, sums);
    case NormPass::ApplyGradient:
      return transform<Element, NormPass::ApplyGradient>(call, begin, end, tables, sums);
  }
}

}  // namespace

__attribute__((flatten)) void DVDP_KERNEL(const NormCall& call, NormPass pass, int64_t begin,
                                          int64_t end, const float* tables, float* sums) {
  if (call.dtype == DType::Float32) return run<float>(call, pass, begin, end, tables, sums);
  if (call.dtype == DType::BFloat16) return run<BFloat16>(call, pass, begin, end, tables, sums);
  run<Float16>(call, pass, begin, end, tables, sums);
}

}  // namespace dvdp
