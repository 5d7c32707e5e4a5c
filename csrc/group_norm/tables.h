// The operands that have a value for each channel: as the kernels read them, and their gradients.
#pragma once

#include <array>
#include <vector>

#include "call.h"

namespace dvdp {

enum TableSlot : int { XBias, Weight, Bias, Scale, Shift, TableSlots };

struct TableForm {
  DType dtype;
  int64_t width, stride;  // between samples; 0 if they share one row
};
using TableForms = std::array<TableForm, TableSlots>;

class Tables {
 public:
  // Sets the call's x_bias, gain and lift, which last as long as this object.
  Tables(NormCall& call, const TableForms& forms, void* const* data) : call_(call) {
    for (int slot = 0; slot < TableSlots; ++slot) {
      given_[slot] = {static_cast<const float*>(data[slot]), forms[slot].stride};
      if (forms[slot].dtype == DType::BFloat16)
        widen_table<BFloat16>(slot, forms[slot], data[slot]);
      if (forms[slot].dtype == DType::Float16) widen_table<Float16>(slot, forms[slot], data[slot]);
    }
    call.x_bias = given_[XBias], call.gain = or_else(Weight, 1), call.lift = or_else(Bias, 0);
    if (!data[Scale] && !data[Shift]) return;
    const int64_t channels = call.channels;
    or_else(Scale, 0), or_else(Shift, 0), modulated_.resize(2 * call.samples * channels);
    for (int64_t n = 0; n < call.samples; ++n) {
      const float *weight = given_[Weight].data, *bias = given_[Bias].data;
      const float *scale = given_[Scale].of(n), *shift = given_[Shift].of(n);
      float *const gain = modulated_.data() + 2 * n * channels, *const lift = gain + channels;
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) {
        gain[c] = weight[c] * (1 + scale[c]), lift[c] = bias[c] * (1 + scale[c]) + shift[c];
      }
    }
    call.gain = {modulated_.data(), 2 * channels};
    call.lift = {modulated_.data() + channels, 2 * channels};
  }

  // From the sums that backward has left. A gradient with no stride is summed over the samples.
  void write_gradient(int slot, TableForm form, void* to) {
    std::vector<float> row(form.width);
    const NormOperand scales = or_else(Scale, 0);
    for (int64_t n = 0; n < call_.samples; ++n) {
      const auto add = [&](auto term) {
        float* const sums = row.data();
#pragma omp simd
        for (int64_t c = 0; c < form.width; ++c) sums[c] += term(c);
      };
      const float *through = call_.sum(Through, n), *alone = call_.sum(Alone, n);
      const float *along = call_.sum(TimesNormal, n), *scale = scales.of(n);
      const float *weight = given_[Weight].data, *bias = given_[Bias].data;
      if (slot == XBias) add([&](int64_t c) { return through[c]; });
      if (slot == Weight) add([&](int64_t c) { return (1 + scale[c]) * along[c]; });
      if (slot == Bias) add([&](int64_t c) { return (1 + scale[c]) * alone[c]; });
      if (slot == Scale) add([&](int64_t c) { return weight[c] * along[c] + bias[c] * alone[c]; });
      if (slot == Shift) add([&](int64_t c) { return alone[c]; });
      if (!form.stride && n + 1 < call_.samples) continue;
      if (form.dtype == DType::Float32) move_out(row, static_cast<float*>(to) + n * form.stride);
      if (form.dtype == DType::BFloat16)
        move_out(row, static_cast<BFloat16*>(to) + n * form.stride);
      if (form.dtype == DType::Float16) move_out(row, static_cast<Float16*>(to) + n * form.stride);
    }
  }

 private:
  template <class Element>
  static void move_out(std::vector<float>& row, Element* to) {
    for (size_t c = 0; c < row.size(); ++c) narrow(row[c], to[c]), row[c] = 0;
  }

  NormOperand or_else(int slot, float value) {
    if (!given_[slot].data) {
      room_[slot].assign(call_.channels, value);
      given_[slot] = {room_[slot].data(), 0};
    }
    return given_[slot];
  }

  template <class Element>
  void widen_table(int slot, TableForm form, const void* data) {
    const int64_t rows = form.stride ? call_.samples : 1;
    room_[slot].resize(rows * form.width);
    for (int64_t row = 0; row < rows; ++row) {
      const Element* const from = static_cast<const Element*>(data) + row * form.stride;
      float* const to = room_[slot].data() + row * form.width;
      for (int64_t c = 0; c < form.width; ++c) to[c] = widen(from[c]);
    }
    given_[slot] = {room_[slot].data(), form.stride ? form.width : 0};
  }

  const NormCall& call_;
  NormOperand given_[TableSlots];
  std::vector<float> room_[TableSlots], modulated_;
};

}  // namespace dvdp
