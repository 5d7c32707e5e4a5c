// Kernels are compiled once for any call, and again for the commonest, whose branches on dtypes
// and optional operands then fold away.
#pragma once

#include "call.h"

namespace dvdp {

template <class T>
struct Tag {
  using type = T;
};

struct AnyCall {
  static DVDP_INLINE void pin(Call&) {}
};

// One dtype and even rows throughout, and no history, given noise, estimate or target.
template <DType Type, bool WithY>
struct PlainCall {
  static constexpr unsigned kUnusedGains =
      1 << History | 1 << SecondOther | 1 << Bounds | (WithY ? 1 << SecondX : 1 << Y);

  static bool matches(const Call& call) {
    for (int slot = 0; slot < ImageSlots; ++slot) {
      if (call.has_image(slot) && call.image[slot].dtype != Type) return false;
    }
    return call.even_rows && !(call.gain_slots & kUnusedGains) && !call.has_image(Noise) &&
           call.has_image(Y) == WithY;
  }

  // Changes nothing that a matching call uses, but makes it known at compile time.
  static DVDP_INLINE void pin(Call& call) {
    DVDP_UNROLL
    for (int slot = 0; slot < ImageSlots; ++slot) call.image[slot].dtype = Type;
    call.even_rows = true, call.gain_slots &= ~kUnusedGains;
    call.image[History].data = call.image[Noise].data = nullptr;
    call.image[WithY ? Second : Y].data = nullptr;
  }
};

// Calls `use` with the Tag of the narrowest variant that matches.
template <Resampling Kind, class Use>
void with_variant(const Call& call, Use use) {
  [[maybe_unused]] const auto attempt = [&](auto variant) {
    if (!decltype(variant)::type::matches(call)) return false;
    use(variant);
    return true;
  };
  if constexpr (Kind != Resampling::Adjoint) {
    if (attempt(Tag<PlainCall<DType::Float32, false>>{})) return;
    if (attempt(Tag<PlainCall<DType::BFloat16, false>>{})) return;
  }
  if constexpr (Kind == Resampling::Same) {
    if (attempt(Tag<PlainCall<DType::Float32, true>>{})) return;
    if (attempt(Tag<PlainCall<DType::BFloat16, true>>{})) return;
  }
  use(Tag<AnyCall>{});
}

}  // namespace dvdp
