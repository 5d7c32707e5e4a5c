// Group normalisation on a CPU: the statistics between its two passes, and the threads.
#include <cmath>

#include "../common/cpu_module.h"
#include "call.h"

namespace dvdp {
namespace {

// Sums are float within a span of rows, and double across spans. Threads share a sample by spans.
int64_t span_rows(const NormCall& call) {
  return call.rows > 512 ? 256 : std::max<int64_t>(32, (call.rows + 1) / 2);
}
// Below this many values, waking threads costs more than it saves.
constexpr int64_t kLeastShared = 65536;

float entry(const float* table, int64_t index, float absent) {
  return table ? table[index] : absent;
}

// One sample's work. Each span has sums of its own, so the order of additions is fixed.
class Sample {
 public:
  Sample(const NormCall& call, NormKernel* kernel, int64_t index, float* room)
      : call_(call),
        kernel_(kernel),
        index_(index),
        padded_(call.padded()),
        span_(span_rows(call)),
        tables_(room),
        statistics_(call.statistics + index * 2 * call.channels) {}

  static int64_t spans(const NormCall& call) { return (call.rows - 1) / span_rows(call) + 1; }
  static int64_t room(const NormCall& call) {
    return (NormTables + kNormSums * spans(call)) * call.padded();
  }

  void forward(int threads) {
    pass(NormPass::Measure, threads);
    find_statistics();
    fill_tables();
    pass(NormPass::Apply, threads);
  }

  void backward(int threads) {
    fill_tables();
    pass(NormPass::MeasureGradient, threads);
    gather_gradient();
    pass(NormPass::ApplyGradient, threads);
    for (int64_t c = 0; c < call_.channels; ++c) result(0, c) = float(over_spans(0, c));
  }

 private:
  float* sums(int64_t span, int which = 0) const {
    return tables_ + (NormTables + kNormSums * span + which) * padded_;
  }
  float& table(NormTable name, int64_t c) const { return tables_[name * padded_ + c]; }
  float& result(int which, int64_t c) const {
    return call_.sums[(which * call_.samples + index_) * call_.channels + c];
  }
  // A total holds x_bias already.
  float added(int64_t c) const {
    return call_.total ? 0.f : entry(call_.x_bias, index_ * call_.x_bias_stride + c, 0.f);
  }
  float factor(int64_t c) const {
    return 1.f + entry(call_.scale, index_ * call_.scale_stride + c, 0.f);
  }

  double over_spans(int which, int64_t c) const {
    double sum = 0;
    for (int64_t span = 0; span < spans(call_); ++span) sum += sums(span, which)[c];
    return sum;
  }

  void pass(NormPass which, int threads) const {
    const auto one = [&](int64_t span) {
      const int64_t first = index_ * call_.rows, end = std::min((span + 1) * span_, call_.rows);
      kernel_(call_, which, first + span * span_, first + end, tables_, sums(span));
    };
    if (threads == 1 || spans(call_) == 1) {
      for (int64_t span = 0; span < spans(call_); ++span) one(span);
      return;
    }
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t span = 0; span < spans(call_); ++span) one(span);
  }

  void find_statistics() const {
    const int64_t size = call_.channels / call_.groups;
    for (int64_t first = 0; first < call_.channels; first += size) {
      const double origin = double(sums(0)[first]) + added(first);
      double sum = 0, squares = 0;
      for (int64_t span = 0; span < spans(call_); ++span) {
        const double rows = double(std::min(span_, call_.rows - span * span_));
        for (int64_t c = first; c < first + size; ++c) {
          const double pivot = double(sums(span)[c]) + added(c) - origin, own = sums(span, 1)[c];
          sum += own + rows * pivot;
          squares += sums(span, 2)[c] + pivot * (2 * own + rows * pivot);
        }
      }
      const double count = double(call_.rows * size), mean = sum / count;
      const double variance = std::max(squares / count - mean * mean, 0.0);
      std::fill_n(statistics_ + first, size, float(origin + mean));
      std::fill_n(statistics_ + call_.channels + first, size,
                  float(1 / std::sqrt(variance + call_.eps)));
    }
  }

  void fill_tables() const {
    for (int64_t c = 0; c < call_.channels; ++c) {
      table(Centre, c) = statistics_[c] - added(c);
      table(InverseStd, c) = statistics_[call_.channels + c];
      table(Gain, c) = entry(call_.weight, c, 1.f) * factor(c);
      table(Lift, c) = entry(call_.bias, c, 0.f) * factor(c) +
                       entry(call_.shift, index_ * call_.shift_stride + c, 0.f);
    }
  }

  void gather_gradient() const {
    const int64_t size = call_.channels / call_.groups;
    for (int64_t first = 0; first < call_.channels; first += size) {
      double group_plain = 0, group_along = 0;
      for (int64_t c = first; c < first + size; ++c) {
        const double plain = over_spans(1, c), along = over_spans(2, c);
        result(1, c) = float(factor(c) * along);
        result(2, c) = float(factor(c) * plain);
        result(3, c) =
            float(entry(call_.weight, c, 1.f) * along + entry(call_.bias, c, 0.f) * plain);
        result(4, c) = float(plain);
        group_plain += table(Gain, c) * plain;
        group_along += table(Gain, c) * along;
      }
      const double count = double(call_.rows * size);
      std::fill_n(&table(Plain, first), size, float(group_plain / count));
      std::fill_n(&table(Along, first), size, float(group_along / count));
    }
  }

  const NormCall& call_;
  NormKernel* const kernel_;
  const int64_t index_, padded_, span_;
  float* const tables_;
  float* const statistics_;
};

// Forward, or backward if the call has y_grad. The result does not depend on `threads`.
void launch(int dtype, const std::array<int64_t, 8>& sizes, bool silu, uint32_t drop_below,
            float keep_gain, double eps, const std::array<uintptr_t, 17>& addresses, int set,
            int threads) {
  NormCall call{DType(dtype), sizes[0], sizes[1], sizes[2],   sizes[3],  sizes[4], sizes[5],
                sizes[6],     sizes[7], silu,     drop_below, keep_gain, eps};
  point_at(addresses.data(), call.x, call.residual, call.skip, call.x_bias, call.weight, call.bias,
           call.scale, call.shift, call.dropout_seed, call.statistics, call.total, call.sums,
           call.y_grad, call.sum_grad, call.x_grad, call.skip_grad, call.y);
  if (call.samples * call.rows * call.channels < kLeastShared) threads = 1;
  const int64_t channel_bytes = call.samples * call.rows * element_size(call.dtype);
  advise_huge_pages(call.y, channel_bytes * call.channels);
  advise_huge_pages(call.total, channel_bytes * call.channels);
  advise_huge_pages(call.x_grad, channel_bytes * call.own);
  advise_huge_pages(call.skip_grad, channel_bytes * (call.channels - call.own));

  // A thread that keeps a whole sample finds it in its cache on the second pass.
  const bool by_sample = call.samples % threads == 0 || call.samples >= Sample::spans(call);
  const int64_t shares = by_sample ? std::min<int64_t>(threads, call.samples) : 1;
  const int64_t room = Sample::room(call);
  std::vector<float> rooms(shares * room);

  const auto run_share = [&](int64_t share) {
    float* const own = rooms.data() + share * room;
    for (int64_t n = call.samples * share / shares; n < call.samples * (share + 1) / shares; ++n) {
      std::fill_n(own, room, 0.f);
      Sample sample(call, DVDP_BUILD_FOR(set, group_norm), n, own);
      call.y_grad ? sample.backward(by_sample ? 1 : threads)
                  : sample.forward(by_sample ? 1 : threads);
    }
  };
  if (shares == 1) return run_share(0);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t share = 0; share < shares; ++share) run_share(share);
}

}  // namespace

void define_group_norm(py::module_ module) { module.def("launch", launch, Unlocked()); }

}  // namespace dvdp
