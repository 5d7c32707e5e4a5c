// _fused_conv_cuda: turns a plan and addresses into a launch of the fused convolution.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <vector>

#include "../common/cuda_device.h"
#include "hopper_conv.h"

namespace dvdp::hopper {
namespace {

namespace py = pybind11;

// By way of the runtime, so that the module loads without a driver.
decltype(&cuTensorMapEncodeTiled) tensor_map_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault, nullptr));
#else
  check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, nullptr));
#endif
  if (!function) throw std::runtime_error("this CUDA driver has no tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// A box is 64 columns of 16 output channels: the even ones, and then the odd ones.
CUtensorMap map_matrix(uintptr_t matrix, uint64_t channels, uint64_t positions, uint64_t columns) {
  static const auto encode = tensor_map_encoder();
  const uint64_t row_bytes = 2 * positions * columns;
  const cuuint64_t sizes[] = {columns, positions, channels / 2, 2};
  const cuuint64_t strides[] = {2 * columns, 2 * row_bytes, row_bytes};
  const cuuint32_t box[] = {64, 1, 8, 2}, dense[] = {1, 1, 1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, reinterpret_cast<void*>(matrix), sizes,
             strides, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("fused_conv: the driver refuses this weight's layout");
  }
  return map;
}

template <size_t Count>
using Numbers = std::array<int, Count>;

// The arguments are the fields of the classes of the same names in fused_conv/plan.py.
class Plan {
 public:
  Plan(Numbers<6> geometry, Numbers<4> channels, int positions, Numbers<4> tiling,
       const std::vector<std::pair<Numbers<7>, std::vector<Numbers<5>>>>& chunks)
      : positions_(positions) {
    Conv& c = conv_;
    std::tie(c.samples, c.height, c.width, c.out_channels, c.in_step, c.out_step) =
        std::tuple_cat(geometry);
    std::copy(channels.begin(), channels.end(), c.source_channels);
    std::tie(how_.rows, how_.strips, c.splits, how_.blocks) = std::tuple_cat(tiling);
    c.strips_across = (c.width + 7) / 8;
    c.strips_per_sample = (c.height + how_.rows - 1) / how_.rows * c.strips_across;
    c.channel_tiles = (c.out_channels + 127) / 128 * c.out_step * c.out_step;
    c.tiles = (c.samples * c.strips_per_sample + how_.strips - 1) / how_.strips * c.channel_tiles;
    if (c.splits > int(chunks.size()) || (c.splits > 1 && how_.blocks != c.tiles)) {
      throw py::value_error("fused_conv: blocks that share a tile need a chunk each, and no other");
    }
    uint16_t count = 0;
    for (const auto& [fields, taps] : chunks) {
      if (c.chunk_count == kMostChunks || count + taps.size() > kMostTaps) {
        throw py::value_error("fused_conv: too many channels");
      }
      Chunk& to = c.chunks[c.chunk_count++];
      to.source = fields[0], to.channel = fields[1], to.column = fields[2];
      to.row_phase = fields[3], to.column_phase = fields[4];
      to.normalised = fields[5], to.bordered = fields[6], to.first_tap = count;
      for (const auto& [matrix, position, column, down, right] : taps) {
        Tap& tap = c.taps[count++];
        tap.matrix = matrix, tap.position = position, tap.column = column;
        tap.shift = (down * how_.strips * kHaloWidth + right) * kRowBytes / 16;
      }
    }
    c.chunks[c.chunk_count].first_tap = count;
  }

  void launch(const std::array<uintptr_t, 18>& addresses, int64_t scale_stride,
              int64_t shift_stride, int group_size, float eps, bool silu, uint32_t drop_below,
              float keep_gain, bool bfloat16, bool overlap, int device, uintptr_t stream) const {
    const DeviceGuard guard(device);
    Conv c = conv_;
    Norm& norm = c.norm;
    auto next = addresses.begin();
    const auto take = [&](auto&... pointers) {
      ((pointers = reinterpret_cast<std::decay_t<decltype(pointers)>>(*next++)), ...);
    };
    for (int i = 0; i < 2; ++i) {
      const int columns = c.source_channels[2 * i] + c.source_channels[2 * i + 1];
      const uintptr_t matrix = *next++;
      if (columns) c.matrices[i] = map_matrix(matrix, c.out_channels, i ? 1 : positions_, columns);
    }
    take(c.sources[0], c.sources[1], c.sources[2], c.sources[3], c.bias, c.residual, c.out);
    take(c.out_moments, norm.moments[0], norm.moments[1]);
    take(norm.weight, norm.bias, norm.scale, norm.shift, norm.dropout_seed, norm.statistics);
    norm.scale_stride = scale_stride, norm.shift_stride = shift_stride;
    norm.group_size = group_size, norm.eps = eps, norm.silu = silu;
    norm.drop_below = drop_below, norm.keep_gain = keep_gain;
    norm.channels = c.source_channels[0] + c.source_channels[1];
    norm.share = 1.0 / group_size / c.height / c.width;
    Launch how = how_;
    how.overlap = overlap, how.stream = reinterpret_cast<cudaStream_t>(stream);
    check(bfloat16 ? hopper::launch<__nv_bfloat16>(c, how) : hopper::launch<__half>(c, how));
  }

 private:
  Conv conv_ = {};
  Launch how_ = {};
  int positions_;
};

}  // namespace
}  // namespace dvdp::hopper

PYBIND11_MODULE(_fused_conv_cuda, module) {
  using namespace dvdp::hopper;
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init<Numbers<6>, Numbers<4>, int, Numbers<4>,
                    const std::vector<std::pair<Numbers<7>, std::vector<Numbers<5>>>>&>())
      .def("launch", &Plan::launch);
  module.def("probe", [] { tensor_map_encoder(); });
}
