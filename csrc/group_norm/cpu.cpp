// Group normalisation on a CPU: binds a call's operands, and shares its work out among threads.
#include <memory>
#include <numeric>
#include <optional>

#include "../common/address.h"
#include "../common/cpu_module.h"
#include "sample.h"
#include "tables.h"

namespace dvdp {
namespace {

// Below this many values, waking threads costs more than it saves.
constexpr int64_t kLeastShared = 32768;

// Calls `use(share, begin, end)` for equal shares of `parts`.
template <class Use>
void share_out(int64_t parts, int threads, Use use) {
  const int64_t shares = std::min<int64_t>(threads, parts);
  if (shares == 1) return use(0, 0, parts);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t share = 0; share < shares; ++share) {
    use(share, parts * share / shares, parts * (share + 1) / shares);
  }
}

// A thread that keeps a whole sample finds it in its cache on the second pass. Threads share a few
// large samples by rows, and a few small ones by channels, which needs no meeting between passes.
void run_channels_last(const NormCall& call, NormKernel* kernel, int threads) {
  const bool uneven = call.samples % threads != 0;
  const int64_t spans = Sample::spans(call);
  const bool by_rows = uneven && spans > 2 && call.samples < spans;
  // Slices hold whole groups and whole vectors.
  const int64_t unit = std::lcm(call.channels / call.groups, 16);
  const int64_t units = (call.channels + unit - 1) / unit;
  const int64_t slices =
      uneven && !by_rows && call.samples < 4 * threads ? std::min<int64_t>(threads, units) : 1;
  const int64_t parts = call.samples * slices,
                shares = by_rows ? 1 : std::min<int64_t>(threads, parts);
  // Made here, since a thread could not report a lack of memory.
  std::vector<Sample> samples;
  samples.reserve(shares);
  while (int64_t(samples.size()) < shares) samples.emplace_back(call, kernel);
  const auto edge = [&](int64_t slice) {
    return std::min(units * slice / slices * unit, call.channels);
  };
  share_out(parts, by_rows ? 1 : threads, [&](int64_t share, int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t slice = part % slices;
      samples[share].run(part / slices, edge(slice), edge(slice + 1), by_rows ? threads : 1);
    }
  });
}

// The result does not depend on `threads`.
void run(const NormCall& call, NormKernel* kernel, int threads) {
  const int64_t channel_bytes = call.samples * call.pixels * element_size(call.dtype);
  advise_huge_pages(call.y, channel_bytes * call.channels);
  advise_huge_pages(call.total, channel_bytes * call.channels);
  advise_huge_pages(call.x_grad, channel_bytes * call.own);
  advise_huge_pages(call.skip_grad, channel_bytes * (call.channels - call.own));
  if (!call.planar) return run_channels_last(call, kernel, threads);
  share_out(call.samples * call.groups, threads, [&](int64_t, int64_t begin, int64_t end) {
    kernel(call, NormPass::WholeGroups, begin, end, nullptr, nullptr);
  });
}

// A call's metadata, fixed once from Python.
class NormPlan {
 public:
  // For the five tables, and then for their gradients: the dtype, the width and the stride.
  using Forms = std::array<std::array<int64_t, 3>, 2 * TableSlots>;

  NormPlan(int dtype, bool planar, bool silu, const std::array<int64_t, 5>& sizes,
           uint32_t drop_below, float keep_gain, double eps, const Forms& forms)
      : call_{DType(dtype), planar,   silu,       sizes[0],  sizes[1], sizes[2],
              sizes[3],     sizes[4], drop_below, keep_gain, eps} {
    for (int i = 0; i < 2 * TableSlots; ++i) {
      (i < TableSlots ? forms_ : gradient_forms_)[i % TableSlots] = {DType(forms[i][0]),
                                                                     forms[i][1], forms[i][2]};
    }
  }

  // `operands` is the tuple of operands.py. `others` is (y, total, statistics), and for backward
  // goes on with y_grad, sum_grad, x_grad, skip_grad and the tables' gradients.
  void launch(const py::tuple& operands, const py::tuple& others, int set, int threads) const {
    std::array<uintptr_t, 16 + TableSlots> addresses{};
    int count = 0;
    for (const py::tuple* tensors : {&operands, &others}) {
      for (py::handle tensor : *tensors) addresses.at(count++) = uintptr_t(address(tensor.ptr()));
    }
    NormCall call = call_;
    void* data[TableSlots];
    point_at(addresses.data(), call.x, call.residual, call.skip, data[XBias], data[Weight],
             data[Bias], data[Scale], data[Shift], call.dropout_seed, call.y, call.total,
             call.statistics, call.y_grad, call.sum_grad, call.x_grad, call.skip_grad);
    const bool shared = call.samples * call.pixels * call.channels >= kLeastShared;
    std::optional<py::gil_scoped_release> unlocked;
    if (shared) unlocked.emplace();

    Tables tables(call, forms_, data);
    const std::unique_ptr<float[]> sums(
        call.y_grad ? new float[call.samples * NormSums * call.padded()] : nullptr);
    call.sums = sums.get();
    run(call, DVDP_BUILD_FOR(set, group_norm), shared ? threads : 1);
    for (int slot = 0; slot < TableSlots; ++slot) {
      void* const to = reinterpret_cast<void*>(addresses[16 + slot]);
      if (to) tables.write_gradient(slot, gradient_forms_[slot], to);
    }
  }

 private:
  NormCall call_;
  TableForms forms_, gradient_forms_;
};

}  // namespace

void define_group_norm(py::module_ module) {
  py::class_<NormPlan>(module, "Plan", py::module_local())
      .def(py::init<int, bool, bool, const std::array<int64_t, 5>&, uint32_t, float, double,
                    const NormPlan::Forms&>())
      .def("launch", &NormPlan::launch);
}

}  // namespace dvdp
