// Attention on the convolutions' matrix product, with a query in each lane. The softmax then runs
// down the keys, block by block, and any number of keys and any depth will do.
#pragma once

#include <limits>

#include "../convolution/pack.h"

namespace dvdp {
namespace {

constexpr int64_t kQueryVectors = kQueryBlock / kLanes;

constexpr int64_t round_up(int64_t count, int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

// The parts of a thread's room, by their offsets in bytes.
struct AttentionRoom {
  int64_t depth, keys = 0, values, queries, scores, weights, product, mixed, end;

  explicit AttentionRoom(const AttentionCall& call) : depth(round_up(call.depth, kDepth)) {
    const int64_t all = round_up(call.keys.count, kKeyBlock) * depth * kElementBytes;
    const int64_t row = kQueryBlock * sizeof(float);
    values = round_up(all, 64), queries = 2 * values, scores = queries + depth * row;
    weights = scores + kKeyBlock * row, product = weights + kKeyBlock * row;
    mixed = product + depth * row, end = mixed + depth * row;
  }
};

int64_t attention_bytes(const AttentionCall& call) { return AttentionRoom(call).end; }

// Turns one vector of queries' scores into weights, which are relative to the largest score so far.
// Returns the factor by which earlier weights shrink.
DVDP_INLINE Floats soften(const Floats* scores, int64_t keys, int64_t stride, float gain,
                          Floats& most, Floats& sum, Words* weights) {
  const auto larger = [](Floats a, Floats b) { return a > b ? a : b; };
  const Floats before = most;
  Floats tops[4] = {before, before, before, before};
  int64_t key = 0;
  for (; key + 4 <= keys; key += 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) tops[i] = larger(scores[(key + i) * stride], tops[i]);
  }
  for (; key < keys; ++key) tops[0] = larger(scores[key * stride], tops[0]);
  const Floats top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
  const auto weight_of = [&](Floats score) {
    return exp2_lanes<Element>(limited((score - top) * gain, 64.f));
  };
  Floats added{};
  for (key = 0; key < keys; key += kDepth) {
    const Floats first = weight_of(scores[key * stride]);
    const bool paired = kDepth == 2 && key + 1 < keys;
    const Floats second = paired ? weight_of(scores[(key + 1) * stride]) : Floats{};
    weights[key / kDepth * stride] = interleaved(first, second);
    added += paired ? first + second : first;
  }
  const Floats shrink = exp2_lanes<float>(limited((before - top) * gain, 64.f));
  most = top, sum = sum * shrink + added;
  return shrink;
}

void attend(const AttentionCall& call, int64_t sample, int64_t head, Range queries, char* room) {
  const AttentionRoom parts(call);
  const int64_t depth = call.depth, padded = parts.depth, key_count = call.keys.count;
  const auto row_of = [&](const Tokens& tokens, int64_t token) {
    return static_cast<Element*>(tokens.data) + sample * tokens.per_sample +
           token * tokens.per_token + head * depth;
  };
  Element* const keys = reinterpret_cast<Element*>(room + parts.keys);      // [key][depth]
  Element* const values = reinterpret_cast<Element*>(room + parts.values);  // [block][depth][key]
  Element* const panels = reinterpret_cast<Element*>(room + parts.queries);
  Floats* const scores = reinterpret_cast<Floats*>(room + parts.scores);
  Words* const weights = reinterpret_cast<Words*>(room + parts.weights);
  Floats* const product = reinterpret_cast<Floats*>(room + parts.product);
  Floats* const mixed = reinterpret_cast<Floats*>(room + parts.mixed);  // [panel][depth][vector]

  for (int64_t key = 0; key < round_up(key_count, kDepth); ++key) {
    Element* const column = values + key / kKeyBlock * kKeyBlock * depth + key % kKeyBlock;
    if (key == key_count) {
      for (int64_t c = 0; c < depth; ++c) column[c * kKeyBlock] = Element{};
      break;
    }
    const Element* const value = row_of(call.values, key);
    for (int64_t c = 0; c < depth; ++c) column[c * kKeyBlock] = value[c];
    keys[(key + 1) * padded - 1] = Element{};
    memcpy(keys + key * padded, row_of(call.keys, key), depth * kElementBytes);
  }

  const float gain = 1.44269504f / std::sqrt(float(depth));
  for (int64_t first = queries.begin; first < queries.end; first += kQueryBlock) {
    const int64_t count = std::min(kQueryBlock, queries.end - first), lanes = round_up(count, 16);
    const int64_t width = panel_width(lanes), vectors = width / kLanes;
    // Each panel is [depth / kDepth][query][kDepth].
    memset(panels, 0, lanes * padded * kElementBytes);
    for (int64_t q = 0; q < count; ++q) {
      const Element* const query = row_of(call.queries, first + q);
      Element* const to = panels + q / width * width * padded + q % width * kDepth;
      for (int64_t c = 0; c < depth; ++c) to[c / kDepth * kDepth * width + c % kDepth] = query[c];
    }
    Floats most[kQueryVectors], sums[kQueryVectors] = {};
    std::fill_n(most, kQueryVectors, Floats{} - std::numeric_limits<float>::max());
    std::fill_n(mixed, lanes / kLanes * depth, Floats{});

    for (int64_t key = 0; key < key_count; key += kKeyBlock) {
      const int64_t rows = std::min(kKeyBlock, key_count - key);
      for (int64_t own = 0; own < lanes / kLanes; own += vectors) {
        multiply<false>({reinterpret_cast<char*>(keys + key * padded),
                         reinterpret_cast<char*>(panels + own * kLanes * padded), scores, rows,
                         padded / kDepth, padded * kElementBytes},
                        vectors, 1, {});
        Floats shrink[kMostVectors];
        for (int64_t v = 0; v < vectors; ++v) {
          shrink[v] =
              soften(scores + v, rows, vectors, gain, most[own + v], sums[own + v], weights + v);
        }
        multiply<false>(
            {reinterpret_cast<char*>(values + key * depth), reinterpret_cast<char*>(weights),
             product, depth, round_up(rows, kDepth) / kDepth, kKeyBlock * kElementBytes},
            vectors, 1, {});
        for (int64_t v = 0; v < vectors; ++v) {
          Floats* const total = mixed + own * depth + v;
          for (int64_t i = 0; i < depth * vectors; i += vectors) {
            total[i] = total[i] * shrink[v] + product[i + v];
          }
        }
      }
    }

    for (int64_t own = 0; own * kLanes < count; ++own) {
      const Floats* const total = mixed + own / vectors * vectors * depth + own % vectors;
      const int64_t present = std::min<int64_t>(kLanes, count - own * kLanes);
      const Floats inverse = 1.f / sums[own];
      for (int64_t c = 0; c < depth; c += kLanes) {
        const int64_t channels = std::min<int64_t>(kLanes, depth - c);
        Floats rows[kLanes] = {};
        for (int64_t i = 0; i < channels; ++i) rows[i] = total[(c + i) * vectors] * inverse;
        transpose(rows);
        for (int64_t q = 0; q < present; ++q) {
          Element* const to = row_of(call.out, first + own * kLanes + q) + c;
          channels == kLanes ? store_lanes(to, rows[q])
                             : store_some(to, as_stored(to, rows[q]), channels);
        }
      }
    }
  }
}

}  // namespace
}  // namespace dvdp
