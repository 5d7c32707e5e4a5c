// The arithmetic of one 2×2 block, for the CPU and the CUDA driver alike.
//
// It is written over "lanes": a number on a GPU, or a vector of them that holds one value from
// each of several blocks. A vector type brings its own overloads of the scalar helpers below.
#pragma once

#include <cmath>

#include "call.h"

namespace dvdp {

// Top left, top right, bottom left, bottom right.
template <class Lanes>
struct Block {
  Lanes at[4];

  DVDP_INLINE Lanes sum() const { return (at[0] + at[1]) + (at[2] + at[3]); }
};

// ---- Noise: Philox4x32-10, then Box-Muller. ops/band/noise.py defines it. ----

DVDP_INLINE void multiply_wide(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) {
  const uint64_t product = uint64_t(a) * b;
  high = uint32_t(product >> 32), low = uint32_t(product);
}

DVDP_INLINE float signed_to_float(uint32_t bits) { return float(int32_t(bits)); }

DVDP_INLINE float square_root(float value) {
#ifdef __CUDA_ARCH__
  float root;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(value));
  return root;
#else
  return std::sqrt(value);
#endif
}

// The words of a key and of a counter that all blocks of one sample share.
struct NoiseStream {
  uint32_t seed_low, seed_high, step, index;
};

DVDP_INLINE NoiseStream noise_stream(const Key& key, uint32_t sample) {
  uint64_t seed = key.seed, stream = key.stream;
  if (key.data) {
    const uint64_t* words = key.data + (key.per_sample ? 2 * uint64_t(sample) : 0);
    seed = words[0], stream = words[1];
  }
  return {uint32_t(seed), uint32_t(seed >> 32), uint32_t(stream),
          uint32_t(stream >> 32) + (key.per_sample ? 0 : sample)};
}

// Advances `Count` independent counters together, which hides the multiplications' latency.
template <int Count, class Words>
DVDP_INLINE void philox(Block<Words>* counters, uint32_t key_low, uint32_t key_high) {
  DVDP_UNROLL
  for (int round = 0; round < 10; ++round) {
    DVDP_UNROLL
    for (int i = 0; i < Count; ++i) {
      Words* c = counters[i].at;
      Words high0, low0, high1, low1;
      multiply_wide(c[0], 0xD2511F53u, high0, low0);
      multiply_wide(c[2], 0xCD9E8D57u, high1, low1);
      counters[i] = {{high1 ^ c[1] ^ key_low, low1, high0 ^ c[3] ^ key_high, low0}};
    }
    key_low += 0x9E3779B9u, key_high += 0xBB67AE85u;
  }
}

// −2·ln(u) for u = ((bits >> 1) | 1)/2³¹.
template <class Words>
DVDP_INLINE auto squared_radius(Words bits) {
  using Floats = decltype(signed_to_float(bits));
  const Floats numerator = signed_to_float(bits >> 1 | 1u);
#ifdef __CUDA_ARCH__
  // The hardware's logarithm has an absolute error that the square root would magnify near u = 1.
  const float rest = 1.0f - numerator * 0x1p-31f;
  float log2;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(log2) : "f"(numerator * 0x1p-31f));
  return rest < 0x1p-6f ? ((rest * (2.0f / 3) + 1.0f) * rest + 2.0f) * rest : log2 * -1.38629436f;
#else
  const Words scaled = bit_cast<Words>(numerator);
  // u = 2ᵉ·(1 + f), with 1 + f between √½ and √2.
  const Words exponent = (scaled - 0x3f3504f3u) & 0xff800000u;
  const Floats f = bit_cast<Floats>(Words(scaled - exponent)) - 1.0f;
  Floats series = f * -0.179592267f + 0.288540959f;
  series = series * f - 0.297674477f;
  series = series * f + 0.331035376f;
  series = series * f - 0.399269432f;
  series = series * f + 0.500051677f;
  series = series * f - 0.666678667f;
  series = series * f + 0.999999642f;
  const Floats halvings = signed_to_float(Words((31u << 23) - exponent));
  return halvings * (1.38629436f * 0x1p-23f) + (series * f - 2.0f) * f;
#endif
}

// sin(πt) for |t| ≤ ½.
template <class Floats>
DVDP_INLINE Floats sin_pi(Floats t) {
  const Floats s = t * t;
  return ((((s * 0.0772199556f - 0.598045111f) * s + 2.55003142f) * s - 5.16770697f) * s +
          3.1415925f) *
         t;
}

template <class Words, class Floats>
DVDP_INLINE void box_muller(Words radius_bits, Words angle_bits, Floats& first, Floats& second) {
  const Floats radius = square_root(squared_radius(radius_bits));
#ifdef __CUDA_ARCH__
  const float angle = signed_to_float(angle_bits) * (3.14159265f * 0x1p-31f);
  first = radius * __cosf(angle), second = radius * __sinf(angle);
#else
  const auto magnitude = [](Floats v) {
    return bit_cast<Floats>(bit_cast<Words>(v) & ~(1u << 31));
  };
  const Floats to_right_angle = 0.5f - magnitude(signed_to_float(angle_bits)) * 0x1p-31f;
  const Floats signed_radius = bit_cast<Floats>(bit_cast<Words>(radius) ^ (angle_bits & 1u << 31));
  first = radius * sin_pi(to_right_angle);
  second = signed_radius * sin_pi(0.5f - magnitude(to_right_angle));
#endif
}

// The noise of `Count` sets of blocks, given each block's index within its sample.
template <int Count, class Words, class Floats>
DVDP_INLINE void draw_normals(const NoiseStream& stream, const Words* index, Block<Floats>* z) {
  Block<Words> bits[Count];
  DVDP_UNROLL
  for (int i = 0; i < Count; ++i) {
    bits[i] = {{index[i], Words{}, Words{} + stream.step, Words{} + stream.index}};
  }
  philox<Count>(bits, stream.seed_low, stream.seed_high);
  DVDP_UNROLL
  for (int i = 0; i < Count; ++i) {
    box_muller(bits[i].at[0], bits[i].at[1], z[i].at[0], z[i].at[1]);
    box_muller(bits[i].at[2], bits[i].at[3], z[i].at[2], z[i].at[3]);
  }
}

// ---- Gains ----

// Most gains become (weight of a value, weight of its block's sum). One that scales whole blocks
// has its coarse half first, and the bounds stay (low, high).
template <class Real>
struct Weights {
  Real first, second;
};

template <Resampling Kind, class Real>
DVDP_INLINE Weights<Real> weights(const Call& call, int slot, uint32_t sample) {
  constexpr bool wide = sizeof(Real) == 8;
  Real half[2];
  DVDP_UNROLL
  for (int i = 0; i < 2; ++i) {
    const Scalar& scalar = call.gain[slot][i];
    const int32_t stride = call.gain_stride[slot][i];
    if (stride < 0) {
      half[i] = wide ? Real(scalar.wide) : Real(scalar.narrow);
    } else {
      half[i] = static_cast<const Real*>(scalar.data)[uint64_t(sample) * uint32_t(stride)];
    }
    if (Kind != Resampling::Same && (slot == X || slot == SecondX)) {
      half[i] *= wide ? Real(call.x_scale) : Real(call.narrow_x_scale);
    }
  }
  if (slot == Bounds) return {half[0], half[1]};
  if (slot == X && (Kind == Resampling::Spread || Kind == Resampling::Halve)) return {half[1], 0};
  return {half[0], (half[1] - half[0]) * Real(0.25)};
}

template <class Lanes, class Real>
DVDP_INLINE Block<Lanes> scaled(Weights<Real> gain, const Block<Lanes>& x) {
  const Lanes shared = x.sum() * gain.second;
  Block<Lanes> result;
  DVDP_UNROLL
  for (int i = 0; i < 4; ++i) result.at[i] = x.at[i] * gain.first + shared;
  return result;
}

template <class Lanes, class Real>
DVDP_INLINE void add_scaled(Block<Lanes>& total, Weights<Real> gain, const Block<Lanes>& x) {
  const Lanes sum = x.sum();
  DVDP_UNROLL
  for (int i = 0; i < 4; ++i) {
    total.at[i] = x.at[i] * gain.first + (sum * gain.second + total.at[i]);
  }
}

// NaN stays NaN, as in torch.clamp.
template <class Lanes, class Real>
DVDP_INLINE Lanes clamped(Lanes value, Real low, Real high) {
  value = value < low ? Lanes{} + low : value;
  return value > high ? Lanes{} + high : value;
}

// The derivative of `clamped`, times `grad`.
template <class Lanes, class Real>
DVDP_INLINE Lanes passed(Lanes grad, Lanes value, Real low, Real high) {
  grad = value >= low ? grad : Lanes{};
  return value <= high ? grad : Lanes{};
}

// ---- The primitive ----

// Every gain is its own adjoint. The estimate is made again, to find where it was clipped.
template <class Tile>
DVDP_INLINE void band_adjoint(const Call& call, Tile& tile) {
  using Values = Block<typename Tile::Lanes>;
  const Values grad = tile.load(OutGrad);
  const bool estimates = call.has_gain(Y), has_second = call.has_gain(SecondX);
  Values second{};
  if (call.has_image(SecondGrad)) second = tile.load(SecondGrad);
  if (estimates) add_scaled(second, tile.gain(Y), grad);
  if (call.has_gain(Bounds)) {
    Values estimate = scaled(tile.gain(SecondX), tile.load(SavedX));
    add_scaled(estimate, tile.gain(SecondOther), tile.load(SavedY));
    const auto bounds = tile.gain(Bounds);
    DVDP_UNROLL
    for (int i = 0; i < 4; ++i) {
      second.at[i] = passed(second.at[i], estimate.at[i], bounds.first, bounds.second);
    }
  }
  if (call.has_image(Out)) {
    Values x = scaled(tile.gain(X), grad);
    if (has_second) add_scaled(x, tile.gain(SecondX), second);
    tile.store_spread(x);
  }
  if (call.has_image(Second)) tile.store(Second, scaled(tile.gain(SecondOther), second));
  if (call.has_image(Third)) tile.store(Third, scaled(tile.gain(History), grad));
  if (call.has_image(Fourth)) {
    Values z = scaled(tile.gain(Noise), grad);
    if (has_second && !estimates) add_scaled(z, tile.gain(SecondOther), second);
    tile.store(Fourth, z);
  }
}

// `tile` stands for some blocks of one sample, and moves their values in and out of memory.
template <Resampling Kind, class Tile>
DVDP_INLINE void band_sum(const Call& call, Tile& tile) {
  using Values = Block<typename Tile::Lanes>;
  if constexpr (Kind == Resampling::Adjoint) {
    band_adjoint(call, tile);
  } else if constexpr (Kind == Resampling::Halve) {
    tile.store_coarse(tile.load_x().sum() * tile.gain(X).first);
  } else {
    // Noise comes first, so that a GPU makes it while the tile's loads are in flight.
    Values z{}, out;
    if (call.draws_noise) {
      z = tile.draw();
    } else if (call.has_image(Noise)) {
      z = tile.load(Noise);
    }
    if constexpr (Kind == Resampling::Spread) {
      const auto value = tile.load_coarse() * tile.gain(X).first;
      out = {{value, value, value, value}};
      if (call.has_gain(Noise)) add_scaled(out, tile.gain(Noise), z);
    } else {
      const Values x = tile.load_x();
      out = scaled(tile.gain(X), x);
      if (call.has_gain(Noise)) add_scaled(out, tile.gain(Noise), z);
      Values second = z;
      if (Kind == Resampling::Same && call.has_image(Y)) {
        second = tile.load(Y);
      }
      if (call.has_gain(SecondX)) {
        const Values other = second;
        second = scaled(tile.gain(SecondX), x);
        if (call.has_gain(SecondOther)) add_scaled(second, tile.gain(SecondOther), other);
      }
      if (Kind == Resampling::Same && call.has_image(Y)) {
        if (call.has_gain(Bounds)) {
          const auto bounds = tile.gain(Bounds);
          DVDP_UNROLL
          for (int i = 0; i < 4; ++i) {
            second.at[i] = clamped(second.at[i], bounds.first, bounds.second);
          }
        }
        add_scaled(out, tile.gain(Y), second);
      }
      if (call.has_image(Second)) tile.store(Second, second);
      if (Kind == Resampling::Same && call.has_image(History)) {
        add_scaled(out, tile.gain(History), tile.load(History));
      }
    }
    tile.store(Out, out);
  }
}

}  // namespace dvdp
