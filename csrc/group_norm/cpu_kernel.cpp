// The passes of group normalisation, compiled once for each instruction set.
#include <algorithm>

#include "../common/lanes.h"
#include "call.h"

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

// Each vector of channels goes through a band of rows with its tables and sums in registers.
constexpr int64_t kBand = 16;

struct Band {
  int64_t top, rows;
  bool has_next;  // Fetching from past an image's end may cost a page walk for each line.

  Band(const NormCall& call, int64_t top, int64_t end)
      : top(top),
        rows(std::min(kBand, end - top)),
        has_next(top + kBand < call.samples * call.rows) {}
};

// One vector of channels in a band. It is null if its image is.
template <class Element, class Count>
class Column {
 public:
  DVDP_INLINE Column(const void* image, int64_t width, Band band, int64_t c, Count count)
      : width_(width), count_(count) {
    if (!image) return;
    Element* const top = static_cast<Element*>(const_cast<void*>(image)) + band.top * width;
    // Between them, a band's columns fetch the next band in the order of its addresses.
    first_ = top + c, ahead_ = top + kBand * (c + (band.has_next ? width : 0));
  }

  explicit operator bool() const { return first_; }
  DVDP_INLINE Floats read(int64_t row) const {
    __builtin_prefetch(ahead_ + row * kLanes);
    return load(first_ + row * width_, count_);
  }
  DVDP_INLINE void write(int64_t row, Floats value) const {
    __builtin_prefetch(ahead_ + row * kLanes);
    store(first_ + row * width_, value, count_);
  }

 private:
  Element *first_ = nullptr, *ahead_ = nullptr;
  int64_t width_;
  Count count_;
};

template <class Element>
void add_up(const NormCall& call, Band band) {
  const int64_t own = call.own, extra = call.channels - own;
  const int64_t bias_at = band.top / call.rows * call.x_bias_stride;
  each_vector(
      0, own, DVDP_VECTOR {
        using Part = Column<Element, decltype(count)>;
        const Part x(call.x, own, band, c, count), residual(call.residual, own, band, c, count);
        const Part total(call.total, call.channels, band, c, count);
        const Floats bias = call.x_bias ? load(call.x_bias + bias_at + c, count) : -Floats{};
        for (int64_t i = 0; i < band.rows; ++i) {
          const Floats sum = x.read(i) + bias;
          total.write(i, residual ? sum + residual.read(i) : sum);
        }
      });
  for (int64_t row = band.top; row < band.top + band.rows && extra; ++row) {
    memcpy(static_cast<Element*>(call.total) + row * call.channels + own,
           static_cast<const Element*>(call.skip) + row * extra, extra * sizeof(Element));
  }
}

template <class Element>
void measure(const NormCall call, int64_t begin, int64_t end, float* sums) {
  const void* const image = call.total ? call.total : call.x;
  for (int64_t top = begin; top < end; top += kBand) {
    const Band band(call, top, end);
    if (call.total) add_up<Element>(call, band);
    each_vector(
        0, call.channels, DVDP_VECTOR {
          const Column<Element, decltype(count)> x(image, call.channels, band, c, count);
          const Floats pivot = top == begin ? x.read(0) : load_lanes(sums + c);
          Floats first{}, second{};
          for (int64_t i = 0; i < band.rows; ++i) {
            const Floats offset = x.read(i) - pivot;
            first += offset, second += offset * offset;
          }
          store(sums + c, pivot, count);
          add_to(sums + call.padded() + c, first, count);
          add_to(sums + 2 * call.padded() + c, second, count);
        });
  }
}

// The other three passes, which all start from the normalised values.
template <class Element, NormPass pass>
void transform(const NormCall call, int64_t begin, int64_t end, const float* tables, float* sums) {
  const int64_t channels = call.channels, padded = call.padded();
  const Dropout drop(call);

  const auto segment = [&](Band band, int64_t first, int64_t last, void* target) {
    each_vector(
        first, last, DVDP_VECTOR {
          using Part = Column<Element, decltype(count)>;
          const auto image = [&](const void* data) { return Part(data, channels, band, c, count); };
          const auto x = image(call.total ? call.total : call.x), y = image(call.y);
          const auto y_grad = image(call.y_grad), sum_grad = image(call.sum_grad);
          const Part x_grad(target, last - first, band, c - first, count);
          const auto table = [&](NormTable name) { return load_lanes(tables + name * padded + c); };
          const Floats centre = table(Centre), inverse_std = table(InverseStd), lift = table(Lift);
          const Floats gain = table(Gain) * inverse_std, plain = table(Plain) * inverse_std;
          const Floats along = table(Along) * inverse_std;
          // One long chain for each row would fill the processor's window, so these are short
          // loops.
          const int64_t at = band.top * channels + c;
          Floats offset[kBand], z[kBand], work[kBand];
          for (int64_t i = 0; i < band.rows; ++i) {
            offset[i] = x.read(i) - centre;
            z[i] = offset[i] * gain + lift;
            // The limit keeps all products normal.
            work[i] = limited(z[i] * -1.44269504f, 64.f);
          }
          if (call.silu) {
            for (int64_t i = 0; i < band.rows; ++i) work[i] = 1.f + exp2_lanes<Element>(work[i]);
            for (int64_t i = 0; i < band.rows; ++i) {
              const Floats gate = z[i] < -44.f ? 0.f : 1.f / work[i];
              z[i] *= gate;
              if (pass != NormPass::Apply) work[i] = gate + z[i] * (1.f - gate);
            }
          }
          if (pass != NormPass::MeasureGradient && y) {
            for (int64_t i = 0; i < band.rows; ++i) y.write(i, drop(z[i], at + i * channels));
          }
          if constexpr (pass == NormPass::Apply) return;

          Floats sum{}, sum_along{};
          for (int64_t i = 0; i < band.rows; ++i) {
            const Floats normal = offset[i] * inverse_std, given = y_grad.read(i);
            Floats grad = drop(call.silu ? given * work[i] : given, at + i * channels);
            if constexpr (pass == NormPass::ApplyGradient) {
              grad = grad * gain - plain - normal * along;
              if (sum_grad) grad += sum_grad.read(i);
              x_grad.write(i, grad);
            }
            sum += grad, sum_along += grad * normal;
          }
          if constexpr (pass == NormPass::ApplyGradient) add_to(sums + c, sum, count);
          if constexpr (pass == NormPass::MeasureGradient) {
            add_to(sums + padded + c, sum, count), add_to(sums + 2 * padded + c, sum_along, count);
          }
        });
  };
  const int64_t own = pass == NormPass::ApplyGradient ? call.own : channels;
  for (int64_t top = begin; top < end; top += kBand) {
    const Band band(call, top, end);
    segment(band, 0, own, call.x_grad);
    if (own < channels) segment(band, own, channels, call.skip_grad);
  }
}

template <class Element>
void run(const NormCall& call, NormPass pass, int64_t begin, int64_t end, const float* tables,
         float* sums) {
  using P = NormPass;
  if (pass == P::Measure) return measure<Element>(call, begin, end, sums);
  if (pass == P::Apply) return transform<Element, P::Apply>(call, begin, end, tables, sums);
  if (pass == P::MeasureGradient)
    return transform<Element, P::MeasureGradient>(call, begin, end, tables, sums);
  transform<Element, P::ApplyGradient>(call, begin, end, tables, sums);
}

}  // namespace

__attribute__((flatten)) void DVDP_KERNEL(const NormCall& call, NormPass pass, int64_t begin,
                                          int64_t end, const float* tables, float* sums) {
  if (call.dtype == DType::Float32) return run<float>(call, pass, begin, end, tables, sums);
  if (call.dtype == DType::BFloat16) return run<BFloat16>(call, pass, begin, end, tables, sums);
  run<Float16>(call, pass, begin, end, tables, sums);
}

}  // namespace dvdp
