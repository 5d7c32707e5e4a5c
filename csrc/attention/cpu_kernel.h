// Self-attention as two pointwise convolutions, whose filters are one head's keys and values.
#pragma once

#include "../convolution/pack.h"

namespace dvdp {
namespace {

// One query's scores, which lie in panels, as weights that are not yet normalised. Returns their
// sum.
DVDP_INLINE float soften(const Floats* scores, int64_t panels, int64_t vectors, int64_t stride,
                         float gain, Element* weights) {
  const auto each = [&](auto use) {
    for (int64_t panel = 0; panel < panels; ++panel) {
      for (int64_t v = 0; v < vectors; ++v) use(scores[panel * stride + v]);
    }
  };
  Floats most = scores[0], sum{};
  each([&](Floats score) { most = score > most ? score : most; });
  most = across_lanes(most, [](Floats a, Floats b) { return a > b ? a : b; });
  each([&](Floats score) {
    const Floats weight = exp2_lanes<Element>(limited((score - most) * gain, 64.f));
    store_lanes(weights, weight);
    weights += kLanes, sum += weight;
  });
  return across_lanes(sum, [](Floats a, Floats b) { return a + b; })[0];
}

void attend(const AttentionCall& call, int64_t sample, int64_t head, Range queries, char* room) {
  const int64_t tokens = call.tokens, depth = call.depth, channels = call.heads * depth;
  const int64_t step = 3 * channels, key_width = panel_width(tokens),
                value_width = panel_width(depth);
  Element* const query = static_cast<Element*>(call.qkv) + sample * tokens * step + head * depth;
  Element* const out = static_cast<Element*>(call.out) + sample * tokens * channels + head * depth;

  char* const keys = room;
  char* const values = keys + tokens * depth * kElementBytes;
  Floats* const mixed = reinterpret_cast<Floats*>(values + tokens * depth * kElementBytes);
  Floats* const scores = mixed + kQueryRows * depth / kLanes;
  Element* const weights = reinterpret_cast<Element*>(scores + kQueryRows * tokens / kLanes);
  const auto key_panel = [&](int64_t token) { return keys + token * depth * kElementBytes; };
  const auto value_panel = [&](int64_t c) { return values + c * tokens * kElementBytes; };
  for (int64_t token = 0; token < tokens; token += key_width) {
    const Filters all{query + channels, kDepth == 1, tokens, depth, {step, 1, 0}};
    pack<Pointwise>(all, token / key_width, key_panel(token));
  }
  for (int64_t c = 0; c < depth; c += value_width) {
    const Filters all{query + 2 * channels, kDepth == 1, depth, tokens, {1, step, 0}};
    pack<Pointwise>(all, c / value_width, value_panel(c));
  }

  const float gain = 1.44269504f / std::sqrt(float(depth));
  const int64_t key_vectors = key_width / kLanes, value_vectors = value_width / kLanes;
  for (int64_t first = queries.begin; first < queries.end; first += kQueryRows) {
    const int64_t rows = std::min(kQueryRows, queries.end - first);
    for (int64_t token = 0; token < tokens; token += key_width) {
      multiply<false>({reinterpret_cast<char*>(query + first * step), key_panel(token),
                       scores + rows * token / kLanes, rows, depth / kDepth, step * kElementBytes},
                      key_vectors, 1, {});
    }
    float sums[kQueryRows];
    for (int64_t row = 0; row < rows; ++row) {
      sums[row] = soften(scores + row * key_vectors, tokens / key_width, key_vectors,
                         rows * key_vectors, gain, weights + row * tokens);
    }
    for (int64_t c = 0; c < depth; c += value_width) {
      multiply<false>({reinterpret_cast<char*>(weights), value_panel(c), mixed, rows,
                       tokens / kDepth, tokens * kElementBytes},
                      value_vectors, 1, {});
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t v = 0; v < value_vectors; ++v) {
          store_lanes(out + (first + row) * channels + c + v * kLanes,
                      mixed[row * value_vectors + v] / sums[row]);
        }
      }
    }
  }
}

}  // namespace
}  // namespace dvdp
