// Group normalisation of planar images. A group is one run of memory, so a thread takes it through
// both passes while it is in the cache.
#pragma once

#include "strip.h"

namespace dvdp {
namespace {

// Sums are float within a block of this many values, and double across blocks.
constexpr int64_t kBlock = 256 * kLanes;

DVDP_INLINE float lane_sum(Floats value) {
  return across_lanes(value, [](Floats a, Floats b) { return a + b; })[0];
}

DVDP_INLINE Floats first_lanes(Floats value, int64_t count) {
  return lane_numbers() < int32_t(std::min<int64_t>(count, kLanes)) ? value : 0.f;
}

DVDP_INLINE Floats in_all_lanes(float value) { return value - Floats{}; }

// Consecutive vectors of a plane.
template <class Element, class Count>
struct Stretch {
  Element* first;
  Count count;

  explicit operator bool() const { return first; }
  DVDP_INLINE Floats read(int64_t i) const { return load(first + i * kLanes, count); }
  DVDP_INLINE void write(int64_t i, Floats value) const { store(first + i * kLanes, value, count); }
};

// A plane's last vector runs on into the next plane if that is the group's too, since partial
// accesses are slow. Its spare lanes stay out of the sums, and the next plane writes them again.
template <class Element, bool Active>
class Group {
 public:
  Group(const NormCall& call, const Dropout& drop, int64_t sample, int64_t first, int64_t size)
      : call_(call),
        drop_(drop),
        n_(sample),
        first_(first),
        end_(first + size),
        lacking_(call.lacking(sample)),
        gain_(call.gain.of(sample)),
        lift_(call.lift.of(sample)) {}

  void forward(double share) const {
    if (call_.total) add_up();
    const Element* const x = plane(call_.source(), call_.channels, first_);
    float origin = widen(x[call_.pixels / 3]) + lacking(first_);
    Sums sums = moments(origin);
    // An origin far from the mean has cancelled digits of the variance.
    if (sums.first * sums.first * share > 0.95 * sums.second) {
      sums = moments(origin += float(sums.first * share));
    }
    const auto statistics =
        NormStatistics::about(origin, sums.first * share, sums.second * share, call_.eps);
    call_.keep(n_, first_, end_, statistics);
    for (int64_t c = first_; c < end_; ++c) pass<NormPass::Apply>(c, statistics, 0, 0);
  }

  void backward(double share) const {
    const NormStatistics statistics = call_.kept(n_, first_);
    const float inverse_std = statistics.inverse_std;
    float *const alone = call_.sum(Alone, n_), *const times_normal = call_.sum(TimesNormal, n_);
    double plain = 0, along = 0;
    for (int64_t c = first_; c < end_; ++c) {
      const Sums sums = pass<NormPass::MeasureGradient>(c, statistics, 0, 0);
      alone[c] = float(sums.first), times_normal[c] = float(sums.second) * inverse_std;
      plain += gain_[c] * alone[c], along += gain_[c] * times_normal[c];
    }
    plain *= share * inverse_std, along *= share * inverse_std * inverse_std;
    float* const through = call_.sum(Through, n_);
    for (int64_t c = first_; c < end_; ++c) {
      through[c] = float(pass<NormPass::ApplyGradient>(c, statistics, plain, along).first);
    }
  }

 private:
  struct Sums {
    double first, second;
  };

  float lacking(int64_t c) const { return lacking_ ? lacking_[c] : 0.f; }

  Element* plane(const void* image, int64_t channels, int64_t c) const {
    return typed<Element>(image) + (n_ * channels + c) * call_.pixels;
  }

  // How many elements a vector may cover from pixel `at`. The skip's planes lie elsewhere.
  int64_t reach(int64_t c, int64_t at) const {
    const int64_t end = c < call_.own ? std::min(end_, call_.own) : end_;
    return std::min<int64_t>(kLanes, (end - c) * call_.pixels - at);
  }

  void add_up() const {
    const int64_t own = call_.own, pixels = call_.pixels;
    for (int64_t c = first_; c < end_; ++c) {
      Element* const total = plane(call_.total, call_.channels, c);
      if (c >= own) {
        memcpy(total, plane(call_.skip, call_.channels - own, c - own), pixels * sizeof(Element));
        continue;
      }
      const Element* const x = plane(call_.x, own, c);
      const Element* const residual = call_.residual ? plane(call_.residual, own, c) : nullptr;
      const float bias = call_.x_bias.data ? call_.x_bias.of(n_)[c] : -0.f;
      const auto add = [&](int64_t at, auto count) DVDP_ALWAYS {
        const Floats sum = load(x + at, count) + bias;
        store(total + at, residual ? sum + load(residual + at, count) : sum, count);
      };
      int64_t at = 0;
      for (; at + kLanes <= pixels; at += kLanes) add(at, Whole{});
      if (at < pixels) add(at, reach(c, at));
    }
  }

  // The sums of the values less `origin`, and of their squares.
  Sums moments(float origin) const {
    // Without a bias for each, the planes are one.
    const int64_t step = lacking_ ? 1 : end_ - first_, length = step * call_.pixels;
    Sums sums{};
    Floats first{}, second{};
    int64_t pending = 0;
    for (int64_t c = first_; c < end_; c += step) {
      const Element* const x = plane(call_.source(), call_.channels, c);
      const float centre = origin - lacking(c);
      const auto add = [&](Floats one, Floats two, int64_t count) DVDP_ALWAYS {
        first += one, second += two;
        if ((pending += count) < kBlock) return;
        sums.first += lane_sum(first), sums.second += lane_sum(second);
        first = second = Floats{}, pending = 0;
      };
      const auto offset = [&](int64_t at) DVDP_ALWAYS { return load_lanes(x + at) - centre; };
      int64_t at = 0;
      for (; at + 4 * kLanes <= length; at += 4 * kLanes) {
        const Floats p = offset(at), q = offset(at + kLanes), r = offset(at + 2 * kLanes),
                     s = offset(at + 3 * kLanes);
        add((p + q) + (r + s), p * p + q * q + r * r + s * s, 4 * kLanes);
      }
      for (; at < length; at += kLanes) {
        const int64_t count = std::min<int64_t>(kLanes, (end_ - c) * call_.pixels - at);
        const Floats p = first_lanes(load(x + at, count) - centre, length - at);
        add(p, p * p, kLanes);
      }
    }
    return {sums.first + lane_sum(first), sums.second + lane_sum(second)};
  }

  template <NormPass which>
  Sums pass(int64_t c, NormStatistics statistics, float plain, float along) const {
    const int64_t channels = call_.channels, pixels = call_.pixels, own = call_.own;
    const Terms terms{in_all_lanes(statistics.mean - lacking(c)),
                      in_all_lanes(gain_[c] * statistics.inverse_std), in_all_lanes(lift_[c]),
                      in_all_lanes(plain), in_all_lanes(along)};
    constexpr bool kLast = which == NormPass::ApplyGradient;
    const auto run = [&](int64_t at, int64_t length, auto count, Floats& one,
                         Floats& two) DVDP_ALWAYS {
      using Part = Stretch<Element, decltype(count)>;
      const auto of = [&](const void* image) {
        return Part{plane(image, channels, c) + at, count};
      };
      const Part none{nullptr, count};
      Part x_grad = none;
      if (kLast)
        x_grad.first = at + (c < own ? plane(call_.x_grad, own, c)
                                     : plane(call_.skip_grad, channels - own, c - own));
      const Strip<Part> strip{of(call_.source()),
                              which == NormPass::Apply || call_.y ? of(call_.y) : none,
                              which == NormPass::Apply ? none : of(call_.y_grad),
                              call_.sum_grad ? of(call_.sum_grad) : none,
                              x_grad,
                              length,
                              (n_ * pixels + at) * channels + c};
      transform<Element, which, Active>(strip, terms, call_.silu, drop_, one, two);
    };
    Sums sums{};
    Floats first{}, second{};
    int64_t at = 0;
    for (; at + kStrip * kLanes <= pixels; at += kStrip * kLanes) {
      run(at, kStrip, Whole{}, first, second);
      if ((at + kStrip * kLanes) % kBlock) continue;
      sums.first += lane_sum(first), sums.second += lane_sum(second);
      first = second = Floats{};
    }
    const int64_t whole = pixels & -kLanes;
    if (at < whole) run(at, (pixels / kLanes) % kStrip, Whole{}, first, second);
    if (whole < pixels) {
      Floats one{}, two{};
      run(whole, 1, reach(c, whole), one, two);
      first += first_lanes(one, pixels - whole), second += first_lanes(two, pixels - whole);
    }
    return {sums.first + lane_sum(first), sums.second + lane_sum(second)};
  }

  const NormCall& call_;
  const Dropout& drop_;
  const int64_t n_, first_, end_;
  const float *const lacking_, *const gain_, *const lift_;
};

// The call is copied, so that the compiler knows that no store changes it.
template <class Element, bool Active, bool Backward>
DVDP_APART void whole_groups(const NormCall call, int64_t begin, int64_t end) {
  const Dropout drop(call);
  const int64_t size = call.channels / call.groups;
  const double share = 1 / double(call.pixels * size);
  int64_t sample = begin / call.groups, first = begin % call.groups * size;
  for (int64_t index = begin; index < end; ++index) {
    const Group<Element, Active> group(call, drop, sample, first, size);
    Backward ? group.backward(share) : group.forward(share);
    if ((first += size) == call.channels) first = 0, ++sample;
  }
}

}  // namespace
}  // namespace dvdp
