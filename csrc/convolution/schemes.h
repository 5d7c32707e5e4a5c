// Each convolution as a bilinear algorithm along one axis, which is then applied along both:
//
//   results = result · ((filter · taps) ⊙ (data · pixels))
//
// Tile t reads its pixels from t·step − lead on, and writes its results from t·result.rows on.
// Each entry of the ⊙ is a point: one matrix product over the channels.
#pragma once

namespace dvdp {

struct Matrix {
  int rows, columns;
  float at[6][6];
};

inline constexpr Matrix kOne{1, 1, {{1}}}, kSum{1, 3, {{1, 1, 1}}};
inline constexpr Matrix kIdentity{3, 3, {{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}};

// A 1×1 convolution.
struct Pointwise {
  static constexpr int step = 1, lead = 0;
  static constexpr Matrix data = kOne, filter = kOne, result = kOne;
};

// Winograd's F(2, 3): 16 products for a 2×2 tile, where the direct sum takes 36.
struct Same {
  static constexpr int step = 2, lead = 1;
  static constexpr Matrix data{4, 4, {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}}};
  static constexpr Matrix filter{4, 3, {{1, 0, 0}, {.5, .5, .5}, {.5, -.5, .5}, {0, 0, 1}}};
  static constexpr Matrix result{2, 4, {{1, 1, 1, 0}, {0, 1, -1, -1}}};
};

// Nearest upsampling first. Its repeated pixels cancel one point of F(2, 3): 9 products for 36.
struct Enlarge {
  static constexpr int step = 1, lead = 1;
  static constexpr Matrix data{3, 3, {{1, -1, 0}, {0, 1, 0}, {0, -1, 1}}};
  static constexpr Matrix filter{3, 3, {{1, 0, 0}, {1, 1, 1}, {0, 0, 1}}};
  static constexpr Matrix result{2, 3, {{1, 1, 0}, {0, 1, 1}}};
};

// Stride 2, by the direct sum.
struct Reduce {
  static constexpr int step = 2, lead = 1;
  static constexpr Matrix data = kIdentity, filter = kIdentity, result = kSum;
};

// An adjoint takes the taps in reverse. Pointwise, Same and Wide are then their own.
struct EnlargeAdjoint {
  static constexpr int step = 2, lead = 1;
  static constexpr Matrix data{3, 4, {{1, 1, 0, 0}, {0, 1, 1, 0}, {0, 0, 1, 1}}};
  static constexpr Matrix filter = kIdentity, result = kSum;
};

struct ReduceAdjoint {
  static constexpr int step = 1, lead = 0;
  static constexpr Matrix data{3, 2, {{1, 0}, {1, 0}, {0, 1}}}, filter = kIdentity;
  static constexpr Matrix result{2, 3, {{0, 1, 0}, {1, 0, 1}}};
};

// F(4, 3): 36 products for a 4×4 tile, where F(2, 3) takes 64. It interpolates at 0, ±a, ±b and ∞,
// which round less than the customary ±1 and ±2 do.
struct Wide {
  static constexpr int step = 4, lead = 1;
  static constexpr float a = 0.70710678f, b = 1.41421356f;
  static constexpr Matrix data{6,
                               6,
                               {{1, 0, -2.5, 0, 1, 0},
                                {0, -b, -2, a, 1, 0},
                                {0, b, -2, -a, 1, 0},
                                {0, -a, -.5, b, 1, 0},
                                {0, a, -.5, -b, 1, 0},
                                {0, 1, 0, -2.5, 0, 1}}};
  static constexpr Matrix filter{6,
                                 3,
                                 {{1, 0, 0},
                                  {-2.f / 3, -b / 3, -1.f / 3},
                                  {-2.f / 3, b / 3, -1.f / 3},
                                  {1.f / 6, b / 6, 1.f / 3},
                                  {1.f / 6, -b / 6, 1.f / 3},
                                  {0, 0, 1}}};
  static constexpr Matrix result{4,
                                 6,
                                 {{1, 1, 1, 1, 1, 0},
                                  {0, a, -a, b, -b, 0},
                                  {0, .5, .5, 2, 2, 0},
                                  {0, a / 2, -a / 2, 2 * b, -2 * b, 1}}};
};

constexpr int kMostTaps = 9;

template <class Scheme>
constexpr int kPoints = Scheme::data.rows * Scheme::data.rows;
template <class Scheme>
constexpr int kTaps = Scheme::filter.columns * Scheme::filter.columns;

}  // namespace dvdp
