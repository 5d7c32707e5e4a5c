// One call of the primitive that ops/band/operands.py defines, as every kernel receives it.
#pragma once

#include "../common/element.h"

namespace dvdp {

// How x and the results relate to the grid of 2×2 blocks.
enum class Resampling : int {
  Same,     // x has the results' size
  Pool,     // x is finer than the results, by `levels`
  Spread,   // x has one value per block
  Halve,    // x is finer than the blocks by `levels`, and the result has one value per block
  Adjoint,  // the backward pass of Same or Pool, whose first result is finer by `levels`
};

enum ImageSlot : int { X, Y, History, Noise, Out, Second, Third, Fourth, ImageSlots };
// What the adjoint reads. Its results are the gradients of the images X to Noise, if wanted.
constexpr int OutGrad = X, SecondGrad = Y, SavedX = History, SavedY = Noise;
// The first four gains have the slots of their images.
enum GainSlot : int { SecondX = 4, SecondOther, Bounds, GainSlots };

// Sizes, or strides in elements, in the results' memory order.
template <class Int>
struct Axes {
  Int sample, plane, row, column, channel;
};

struct Image {
  void* data;  // null when absent
  DType dtype;
  Axes<int64_t> stride;
};

// Half of a gain: a number, or one value per sample, in the type of the arithmetic.
union Scalar {
  const void* data;
  double wide;
  float narrow;
};

struct Key {
  const uint64_t* data;  // null when the words below came from the host
  uint64_t seed, stream;
  bool per_sample;
};

struct Call {
  Resampling resampling;
  int levels;
  double x_scale;  // turns the sums and copies of x into Dᵏx and Dᵀx
  float narrow_x_scale;
  Axes<uint32_t> blocks;
  unsigned gain_slots;
  bool draws_noise;
  bool even_rows;  // in every image, through all planes and samples
  Key key;
  Scalar gain[GainSlots][2];
  int32_t gain_stride[GainSlots][2];  // -1 for a number
  Image image[ImageSlots];

  DVDP_INLINE bool has_image(int slot) const { return image[slot].data != nullptr; }
  DVDP_INLINE bool has_gain(int slot) const { return gain_slots >> slot & 1; }
  DVDP_INLINE bool is_wide() const { return image[X].dtype == DType::Float64; }
  // How many of an image's rows, and columns, one block covers.
  DVDP_INLINE int64_t block_side(int slot) const {
    if (resampling == Resampling::Adjoint) return slot == Out ? int64_t(2) << levels : 2;
    if (slot == X) return resampling == Resampling::Spread ? 1 : int64_t(2) << levels;
    return resampling == Resampling::Halve ? 1 : 2;
  }
  DVDP_INLINE uint32_t rows() const { return blocks.sample * blocks.plane * blocks.row; }
  DVDP_INLINE uint32_t block_count() const { return rows() * blocks.column * blocks.channel; }
  DVDP_INLINE uint32_t blocks_per_channel() const {
    return blocks.plane * blocks.row * blocks.column;
  }
};

// The slots that a kind of call can fill.
template <Resampling Kind>
constexpr int kSlots = Kind == Resampling::Adjoint ? ImageSlots : Third;

// Calls `use` with the call's resampling as a constant.
template <class Use>
void with_resampling(const Call& call, Use use) {
  using R = Resampling;
  if (call.resampling == R::Same) return use(std::integral_constant<R, R::Same>{});
  if (call.resampling == R::Pool) return use(std::integral_constant<R, R::Pool>{});
  if (call.resampling == R::Spread) return use(std::integral_constant<R, R::Spread>{});
  if (call.resampling == R::Halve) return use(std::integral_constant<R, R::Halve>{});
  use(std::integral_constant<R, R::Adjoint>{});
}

// Calls `use` with the image's data as a pointer to its true type.
template <class Real, class Use>
DVDP_INLINE void with_typed_data(const Image& image, Use&& use) {
  if constexpr (sizeof(Real) == 8) {
    use(static_cast<double*>(image.data));
  } else if (image.dtype == DType::Float32) {
    use(static_cast<float*>(image.data));
  } else if (image.dtype == DType::BFloat16) {
    use(static_cast<BFloat16*>(image.data));
  } else {
    use(static_cast<Float16*>(image.data));
  }
}

// Computes the rows of blocks from `begin` to `end`, counted through all samples and planes.
using RowKernel = void(const Call& call, uint32_t begin, uint32_t end);
RowKernel band_baseline, band_avx2, band_avx512;

// Runs every thread of the CUDA kernel that would serve this call, on `threads` host threads.
void run_cuda_grid_on_host(const Call& call, int threads);

}  // namespace dvdp
