// How a GPU thread moves a run of consecutive elements between memory and its registers.
#pragma once

#include "block_math.h"

namespace dvdp {

constexpr uint32_t kMostThreads = 128;  // in a thread block

// Several values in registers, with the operators that block_math.h needs of its lanes.
template <int Count>
struct Pack {
  float at[Count];

  template <class Make>
  static DVDP_INLINE Pack of(Make make) {
    Pack pack;
    DVDP_UNROLL
    for (int i = 0; i < Count; ++i) pack.at[i] = make(i);
    return pack;
  }
  DVDP_INLINE Pack operator+(const Pack& other) const {
    return of([&](int i) { return at[i] + other.at[i]; });
  }
  DVDP_INLINE Pack operator*(float factor) const {
    return of([&](int i) { return at[i] * factor; });
  }
  friend DVDP_INLINE Pack clamped(const Pack& pack, float low, float high) {
    return of([&](int i) { return dvdp::clamped(pack.at[i], low, high); });
  }
  friend DVDP_INLINE Pack passed(const Pack& grad, const Pack& pack, float low, float high) {
    return of([&](int i) { return dvdp::passed(grad.at[i], pack.at[i], low, high); });
  }
};

// The widest access that a run of this many bytes can be made of.
constexpr DVDP_INLINE int access_bytes(int bytes) {
  return bytes % 16 == 0 ? 16 : bytes % 8 == 0 ? 8 : 4;
}

// One access. A GPU gets it by name, or the compiler may split it; on the host it keeps its
// alignment, so that UBSan finds what would fault on a GPU.
template <int Bytes>
struct __attribute__((aligned(Bytes), may_alias)) Piece {
  uint32_t word[Bytes / 4];

#ifdef __CUDA_ARCH__
  using Vector =
      std::conditional_t<Bytes == 16, uint4, std::conditional_t<Bytes == 8, uint2, uint32_t>>;
  static DVDP_INLINE Piece load(const Piece* from) {
    return bit_cast<Piece>(__ldg(reinterpret_cast<const Vector*>(from)));
  }
  DVDP_INLINE void store(Piece* to) const {
    const size_t address = __cvta_generic_to_global(to);
    if constexpr (Bytes == 16) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(word[0]),
                   "r"(word[1]), "r"(word[2]), "r"(word[3]));
    } else if constexpr (Bytes == 8) {
      asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(word[0]), "r"(word[1]));
    } else {
      asm volatile("st.global.b32 [%0], %1;" ::"l"(address), "r"(word[0]));
    }
  }
#else
  static DVDP_INLINE Piece load(const Piece* from) { return *from; }
  DVDP_INLINE void store(Piece* to) const { *to = *this; }
#endif
};

#ifdef __CUDA_ARCH__
// The lanes of a warp trade pieces, so that each store fills whole sectors. Half-filled ones cost
// up to half the bandwidth. All 32 lanes must call this.
template <class Piece, int Count>
__device__ __forceinline__ void store_traded(Piece* to, const Piece (&pieces)[Count]) {
  __shared__ typename Piece::Vector staging[kMostThreads * Count];
  const int lane = threadIdx.x % 32;
  auto* warp = staging + (threadIdx.x - lane) * Count;
  __syncwarp();
  DVDP_UNROLL
  for (int i = 0; i < Count; ++i) {
    warp[lane * Count + i] = bit_cast<typename Piece::Vector>(pieces[i]);
  }
  __syncwarp();
  DVDP_UNROLL
  for (int i = 0; i < Count; ++i) {
    const int taken = lane + 32 * i;
    const auto owner = __shfl_sync(~0u, reinterpret_cast<uint64_t>(to), taken / Count);
    bit_cast<Piece>(warp[taken]).store(reinterpret_cast<Piece*>(owner) + taken % Count);
  }
}
#endif

// `Count` consecutive elements as they lie in memory. They are widened only when they are used,
// so that a thread has the loads of several images in flight at once.
template <int Count>
struct Run {
  uint32_t word[Count];

  DVDP_INLINE void load(const Image& image, int64_t offset) {
    if (image.dtype == DType::Float32) {
      load_words<Count>(static_cast<const float*>(image.data) + offset);
    } else {
      load_words<Count / 2>(static_cast<const uint16_t*>(image.data) + offset);
    }
  }

  DVDP_INLINE Pack<Count> values(DType dtype) const {
    using Values = Pack<Count>;
    if (dtype == DType::Float32) return Values::of([&](int i) { return bit_cast<float>(word[i]); });
    if (dtype == DType::BFloat16) {
      return Values::of([&](int i) {
        return bit_cast<float>(i % 2 ? word[i / 2] & 0xffff0000u : word[i / 2] << 16);
      });
    }
    return Values::of([&](int i) { return widen(Float16{uint16_t(word[i / 2] >> i % 2 * 16)}); });
  }

  // Trading pays where float32 results are much of the traffic; the rest is bound by other things.
  template <bool Trade>
  static DVDP_INLINE void store(const Image& image, int64_t offset, const Pack<Count>& values) {
    if (image.dtype == DType::Float32) {
      store_words<Count, Trade>(static_cast<float*>(image.data) + offset,
                                [&](int i) { return bit_cast<uint32_t>(values.at[i]); });
    } else if (image.dtype == DType::BFloat16) {
      store_narrow<BFloat16>(image, offset, values);
    } else {
      store_narrow<Float16>(image, offset, values);
    }
  }

 private:
  template <class Half>
  static DVDP_INLINE void store_narrow(const Image& image, int64_t offset,
                                       const Pack<Count>& values) {
    store_words<Count / 2, false>(static_cast<Half*>(image.data) + offset, [&](int i) {
      return narrow_pair<Half>(values.at[2 * i], values.at[2 * i + 1]);
    });
  }

  template <int Words>
  DVDP_INLINE void load_words(const void* from) {
    constexpr int kStep = access_bytes(4 * Words) / 4;
    using Part = Piece<4 * kStep>;
    DVDP_UNROLL
    for (int i = 0; i < Words / kStep; ++i) {
      const Part piece = Part::load(static_cast<const Part*>(from) + i);
      DVDP_UNROLL
      for (int j = 0; j < kStep; ++j) word[i * kStep + j] = piece.word[j];
    }
  }

  template <int Words, bool Trade, class WordAt>
  static DVDP_INLINE void store_words(void* to, WordAt word_at) {
    constexpr int kStep = access_bytes(4 * Words) / 4, kPieces = Words / kStep;
    using Part = Piece<4 * kStep>;
    Part pieces[kPieces];
    DVDP_UNROLL
    for (int i = 0; i < Words; ++i) pieces[i / kStep].word[i % kStep] = word_at(i);
#ifdef __CUDA_ARCH__
    if constexpr (Trade && kPieces > 1) {
      store_traded(static_cast<Part*>(to), pieces);
    } else
#endif
    {
      DVDP_UNROLL
      for (int i = 0; i < kPieces; ++i) pieces[i].store(static_cast<Part*>(to) + i);
    }
  }
};

}  // namespace dvdp
