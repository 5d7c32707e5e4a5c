// The passes of group normalisation over the rows of channels-last images.
#pragma once

#include "strip.h"

namespace dvdp {
namespace {

// Calls `use(channel, count)` for each vector.
template <class Use>
DVDP_INLINE void each_vector(int64_t begin, int64_t end, Use&& use) {
  for (; begin + kLanes <= end; begin += kLanes) use(begin, Whole{});
  if (begin < end) use(begin, end - begin);
}

// A span's first band starts its sums.
template <class Count>
DVDP_INLINE void add_to(float* sums, Floats value, Count count, bool starts) {
  store(sums, starts ? value : load_lanes(sums) + value, count);
}

#define DVDP_VECTOR [&](int64_t c, auto count) DVDP_ALWAYS

// Each vector of channels goes through a band of rows with its tables and sums in registers.
constexpr int64_t kBand = kStrip;

struct Band {
  int64_t top, rows;
  bool has_next;  // Fetching from past an image's end may cost a page walk for each line.
  bool is_whole;  // in its width

  Band(const NormCall& call, int64_t top, int64_t end)
      : top(top),
        rows(std::min(kBand, end - top)),
        has_next(top + kBand < call.samples * call.pixels),
        is_whole(call.to - call.from == call.channels) {}
};

// One vector of channels in a band. It is null if its image is.
template <class Element, class Count>
class Column {
 public:
  DVDP_INLINE Column(const void* image, int64_t width, Band band, int64_t c, Count count)
      : width_(width), count_(count) {
    if (!image) return;
    Element* const top = typed<Element>(image) + band.top * width;
    // Between them, a band's columns fetch the next band in the order of its addresses. Of a band
    // that threads share, a column fetches only its own.
    first_ = top + c, ahead_step_ = band.is_whole ? kLanes : width;
    ahead_ = top + (band.is_whole ? kBand * c : c) + (band.has_next ? kBand * width : 0);
  }

  explicit operator bool() const { return first_; }
  DVDP_INLINE Floats read(int64_t row) const {
    __builtin_prefetch(ahead_ + row * ahead_step_);
    return load(first_ + row * width_, count_);
  }
  DVDP_INLINE void write(int64_t row, Floats value) const {
    __builtin_prefetch(ahead_ + row * ahead_step_);
    store(first_ + row * width_, value, count_);
  }

 private:
  Element *first_ = nullptr, *ahead_ = nullptr;
  int64_t width_, ahead_step_ = 0;
  Count count_;
};

template <class Element>
void add_up(const NormCall& call, Band band) {
  const int64_t own = call.own, extra = call.channels - own;
  const int64_t bias_at = band.top / call.pixels * call.x_bias.stride;
  each_vector(
      call.from, std::min(own, call.to), DVDP_VECTOR {
        using Part = Column<Element, decltype(count)>;
        const Part x(call.x, own, band, c, count), residual(call.residual, own, band, c, count);
        const Part total(call.total, call.channels, band, c, count);
        const Floats bias =
            call.x_bias.data ? load(call.x_bias.data + bias_at + c, count) : -Floats{};
        for (int64_t i = 0; i < band.rows; ++i) {
          const Floats sum = x.read(i) + bias;
          total.write(i, residual ? sum + residual.read(i) : sum);
        }
      });
  const int64_t first = std::max(own, call.from);
  for (int64_t row = band.top; row < band.top + band.rows && first < call.to; ++row) {
    memcpy(typed<Element>(call.total) + row * call.channels + first,
           typed<Element>(call.skip) + row * extra + (first - own),
           (call.to - first) * sizeof(Element));
  }
}

template <class Element>
DVDP_APART void measure(const NormCall call, int64_t begin, int64_t end, float* sums) {
  for (int64_t top = begin; top < end; top += kBand) {
    const Band band(call, top, end);
    if (call.total) add_up<Element>(call, band);
    each_vector(
        call.from, call.to, DVDP_VECTOR {
          const Column<Element, decltype(count)> x(call.source(), call.channels, band, c, count);
          const Floats pivot = top == begin ? x.read(0) : load_lanes(sums + c);
          Floats first{}, second{};
          for (int64_t i = 0; i < band.rows; ++i) {
            const Floats offset = x.read(i) - pivot;
            first += offset, second += offset * offset;
          }
          store(sums + c, pivot, count);
          add_to(sums + call.padded() + c, first, count, top == begin);
          add_to(sums + 2 * call.padded() + c, second, count, top == begin);
        });
  }
}

// The other three passes, which all start from the normalised values.
template <class Element, NormPass pass, bool Active>
DVDP_APART void transform_rows(const NormCall call, int64_t begin, int64_t end, const float* tables,
                               float* sums) {
  const int64_t channels = call.channels, padded = call.padded();
  const Dropout drop(call);

  const auto segment = [&](Band band, int64_t first, int64_t last, void* target) {
    each_vector(
        std::max(first, call.from), std::min(last, call.to), DVDP_VECTOR {
          using Part = Column<Element, decltype(count)>;
          const auto of = [&](const void* image) { return Part(image, channels, band, c, count); };
          const Part x_grad(target, last - first, band, c - first, count);
          const Strip<Part> strip{of(call.source()),      of(call.y), of(call.y_grad),
                                  of(call.sum_grad),      x_grad,     band.rows,
                                  band.top * channels + c};
          const auto table = [&](NormTable name) { return load_lanes(tables + name * padded + c); };
          const Terms terms{table(Centre), table(Gain), table(Lift), table(Plain), table(Along)};
          Floats plain{}, along{};
          transform<Element, pass, Active>(strip, terms, call.silu, drop, plain, along);
          if constexpr (pass == NormPass::ApplyGradient)
            add_to(sums + c, plain, count, band.top == begin);
          if constexpr (pass == NormPass::MeasureGradient) {
            add_to(sums + padded + c, plain, count, band.top == begin),
                add_to(sums + 2 * padded + c, along, count, band.top == begin);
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

}  // namespace
}  // namespace dvdp
