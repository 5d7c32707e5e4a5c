// The steps between the passes over a channels-last sample.
#pragma once

#include <algorithm>
#include <vector>

#include "call.h"

namespace dvdp {

// The work on the call's range of channels, in spans of rows, by which threads may share it. Each
// span has float sums of its own, which are added in double and in a fixed order.
class Sample {
 public:
  Sample(const NormCall& call, NormKernel* kernel)
      : call_(call),
        kernel_(kernel),
        padded_(call.padded()),
        size_(call.channels / call.groups),
        span_(span_rows(call)),
        spans_(spans(call)),
        room_((NormTables + kSpanSums * spans_) * padded_),
        totals_(spans_ > 1 ? 2 * padded_ : 0) {}

  static int64_t spans(const NormCall& call) { return (call.pixels - 1) / span_rows(call) + 1; }

  void run(int64_t index, int64_t from, int64_t to, int threads) {
    n_ = index, call_.from = from, call_.to = to;
    if (call_.y_grad) {
      const float* const means = call_.statistics + 2 * n_ * call_.channels;
      fill_tables(means, means + call_.channels);
      pass(NormPass::MeasureGradient, threads);
      gather_gradient(means + call_.channels);
      pass(NormPass::ApplyGradient, threads);
      over_spans(0, call_.sum(Through, n_));
    } else {
      pass(NormPass::Measure, threads);
      find_statistics();
      fill_tables(table(Plain), table(Along));
      pass(NormPass::Apply, threads);
    }
  }

 private:
  static int64_t span_rows(const NormCall& call) {
    return call.pixels > 512 ? 256 : std::max<int64_t>(64, (call.pixels + 1) / 2);
  }

  float* table(NormTable name) { return room_.data() + name * padded_; }
  float* sums(int64_t span, int which = 0) {
    return room_.data() + (NormTables + kSpanSums * span + which) * padded_;
  }

  template <class Use>
  void each_channel(Use use) const {
    const int64_t from = call_.from, to = call_.to;
#pragma omp simd
    for (int64_t c = from; c < to; ++c) use(c);
  }

  void over_spans(int which, float* result) {
    const float* some = sums(0, which);
    if (spans_ == 1) return each_channel([&](int64_t c) { result[c] = some[c]; });
    double* const totals = totals_.data();
    each_channel([&](int64_t c) { totals[c] = some[c]; });
    for (int64_t span = 1; span < spans_; ++span) {
      some = sums(span, which);
      each_channel([&](int64_t c) { totals[c] += some[c]; });
    }
    each_channel([&](int64_t c) { result[c] = float(totals[c]); });
  }

  void pass(NormPass which, int threads) {
    const auto one = [&](int64_t span) {
      const int64_t first = n_ * call_.pixels, end = std::min((span + 1) * span_, call_.pixels);
      kernel_(call_, which, first + span * span_, first + end, room_.data(), sums(span));
    };
    if (threads == 1 || spans_ == 1) {
      for (int64_t span = 0; span < spans_; ++span) one(span);
      return;
    }
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t span = 0; span < spans_; ++span) one(span);
  }

  // Adds two moments of `count` values, after moving their origin down by `gap`.
  static DVDP_INLINE void add_moved(double gap, double count, double first, double second,
                                    double& to_first, double& to_second) {
    to_first += first + count * gap, to_second += second + gap * (2 * first + count * gap);
  }

  // Leaves the means and the inverse deviations in the tables that only backward needs.
  void find_statistics() {
    if (spans_ == 1) return settle_groups(sums(0, 1), sums(0, 2));
    double *const firsts = totals_.data(), *const seconds = firsts + padded_;
    const float* const origins = sums(0);
    each_channel([&](int64_t c) { firsts[c] = seconds[c] = 0; });
    for (int64_t span = 0; span < spans_; ++span) {
      const double rows = double(std::min(span_, call_.pixels - span * span_));
      const float *pivots = sums(span), *first = sums(span, 1), *second = sums(span, 2);
      each_channel([&](int64_t c) {
        add_moved(double(pivots[c]) - origins[c], rows, first[c], second[c], firsts[c], seconds[c]);
      });
    }
    settle_groups(firsts, seconds);
  }

  // From each channel's moments about its first value.
  template <class Real>
  void settle_groups(const Real* firsts, const Real* seconds) {
    const float *const origins = sums(0), *const lacking = call_.lacking(n_);
    const auto origin_of = [&](int64_t c) {
      return double(origins[c]) + (lacking ? lacking[c] : 0);
    };
    const double pixels = double(call_.pixels), share = 1 / (pixels * double(size_));
    for (int64_t first = call_.from; first < call_.to; first += size_) {
      const double origin = origin_of(first);
      double sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum, squares)
      for (int64_t c = first; c < first + size_; ++c) {
        add_moved(origin_of(c) - origin, pixels, firsts[c], seconds[c], sum, squares);
      }
      const auto found = NormStatistics::about(origin, sum * share, squares * share, call_.eps);
      call_.keep(n_, first, first + size_, found);
      std::fill_n(table(Plain) + first, size_, found.mean);
      std::fill_n(table(Along) + first, size_, found.inverse_std);
    }
  }

  void fill_tables(const float* means, const float* inverse_stds) {
    float *const centres = table(Centre), *const gains = table(Gain), *const lifts = table(Lift);
    const float *const gain = call_.gain.of(n_), *const lift = call_.lift.of(n_);
    each_channel([&](int64_t c) {
      centres[c] = means[c], gains[c] = gain[c] * inverse_stds[c], lifts[c] = lift[c];
    });
    if (const float* const lacking = call_.lacking(n_)) {
      each_channel([&](int64_t c) { centres[c] -= lacking[c]; });
    }
  }

  void gather_gradient(const float* inverse_stds) {
    float *const alone = call_.sum(Alone, n_), *const times_normal = call_.sum(TimesNormal, n_);
    over_spans(1, alone), over_spans(2, times_normal);
    each_channel([&](int64_t c) { times_normal[c] *= inverse_stds[c]; });
    const float* const gains = table(Gain);
    const double share = 1 / double(call_.pixels * size_);
    for (int64_t first = call_.from; first < call_.to; first += size_) {
      double plain = 0, along = 0;
#pragma omp simd reduction(+ : plain, along)
      for (int64_t c = first; c < first + size_; ++c) {
        plain += gains[c] * alone[c], along += gains[c] * times_normal[c];
      }
      std::fill_n(table(Plain) + first, size_, float(plain * share));
      std::fill_n(table(Along) + first, size_, float(along * share * inverse_stds[first]));
    }
  }

  NormCall call_;
  NormKernel* const kernel_;
  const int64_t padded_, size_, span_, spans_;
  std::vector<float> room_;
  std::vector<double> totals_;
  int64_t n_ = 0;
};

}  // namespace dvdp
