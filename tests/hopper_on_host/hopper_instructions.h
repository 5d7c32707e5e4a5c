// hopper_instructions.h as the PTX manual describes it, at its least forgiving: a copy spoils
// its target at once and lands as late as it may, and a product reads at either end of its time.
#pragma once

#include "cuda_runtime_api.h"

#define DVDP_DEVICE inline

namespace dvdp::hopper {

using host::self;

inline uint8_t* at(uint32_t address, host::Block* block = self->block) {
  host::faulted |= !block->running;
  const uintptr_t start = reinterpret_cast<uintptr_t>(block->memory.data());
  return reinterpret_cast<uint8_t*>((start + 1023) / 1024 * 1024) + address;
}

inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 3 & 0x70); }

inline uint8_t* shared_memory() { return at(0); }

inline uint32_t address(const void* shared) { return static_cast<const uint8_t*>(shared) - at(0); }

inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}
inline void publish_to_async_units() {}
inline void begin_products() {}
inline void idle(int) {}

template <int>
void grow_registers() {}

template <int>
void shrink_registers() {}

inline bool elected() { return host::meet_warp(), threadIdx.x % 32 == 0; }

inline uint32_t uniform(uint32_t value) {
  host::faulted |= __shfl_sync(~0u, value, 0) != value;
  return value;
}

inline void barrier_init(uint32_t barrier, int arrivals) {
  self->block->barriers[barrier] = {arrivals, arrivals};
}

inline void arrive(host::Barrier& barrier) {
  host::faulted |= --barrier.pending < 0;
  barrier.settle();
}

inline void barrier_arrive(uint32_t barrier) { arrive(self->block->barriers.at(barrier)); }

inline void barrier_arrive_after_copies(uint32_t barrier) {
  host::in_flight.push_back(
      [copies = std::move(self->copies), &state = self->block->barriers.at(barrier)]() mutable {
        host::finish(copies), arrive(state);
      });
  self->copies.clear();
}

inline void barrier_wait(uint32_t barrier, uint32_t parity) {
  host::wait_until(
      [&state = self->block->barriers.at(barrier), parity] { return state.phase != parity; });
  host::meet_warp();  // Its lanes keep in step.
}

inline void sync_warp_group(int group) { host::meet(1 + group, 128); }

inline void cluster_arrive() { ++self->cluster_arrivals; }

inline void cluster_wait() {
  host::wait_until([count = self->cluster_arrivals, next = size_t{0}]() mutable {
    for (; next < host::threads.size(); ++next) {
      if (!host::threads[next].ended && host::threads[next].cluster_arrivals < count) return false;
    }
    return true;
  });
}

inline void copy_async(uint32_t to, const void* from, bool inside) {
  host::faulted |= (to | reinterpret_cast<uintptr_t>(from)) % 16;
  std::memset(at(to), 0xFF, 16);
  self->copies.push_back([=, block = self->block] {
    inside ? std::memcpy(at(to, block), from, 16) : std::memset(at(to, block), 0, 16);
  });
}

inline void wait_for_copies() { host::finish(self->copies); }

inline void copy_box(uint32_t to, const CUtensorMap* map, int x, int y, int z, int bytes,
                     uint32_t barrier) {
  host::Barrier& state = self->block->barriers.at(barrier);
  state.bytes += bytes, arrive(state);
  std::memset(at(to), 0xFF, bytes);
  host::in_flight.push_back([=, &state, block = self->block] {
    const int corner[] = {x, y, z, 0};
    const uint32_t count = map->box[0] * map->box[1] * map->box[2] * map->box[3];
    for (uint32_t i = 0; i < count; ++i) {
      const uint8_t* from = map->values;
      bool inside = true;
      for (uint32_t axis = 0, rest = i; axis < 4; rest /= map->box[axis++]) {
        const uint64_t place = corner[axis] + rest % map->box[axis];
        inside &= place < map->sizes[axis], from += place * map->strides[axis];
      }
      std::memcpy(at(swizzled(to + 2 * i), block), inside ? from : (const uint8_t*)"\0", 2);
    }
    state.bytes -= 2 * count, state.settle();
  });
}

inline float4 load_from_block(uint32_t address, int rank) {
  return *reinterpret_cast<float4*>(at(address, &host::blocks.at(rank)));
}

inline float silu_of_twice(float half) { return half + half * std::tanh(half); }

template <class Element>
float2 widen(uint32_t pair) {
  const uint32_t bits[] = {pair << 16, pair & 0xFFFF0000};
  float2 values;
  return std::memcpy(&values, bits, 8), values;
}

template <class Element>
uint32_t narrow(float low, float high) {
  const auto round = [](float value) -> uint32_t {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

template <int Count>
void pin(float (&)[Count]) {}

inline void read_row(uint64_t matrix, int row, float (&values)[16]) {
  const uint32_t start = 16 * ((matrix & 0x3FFF) + row / 8 * (matrix >> 32 & 0x3FFF) + row % 8 * 8);
  for (int half = 0; half < 2; ++half) {
    const auto* from = reinterpret_cast<const uint16_t*>(at(swizzled(start + 16 * half)));
    for (int i = 0; i < 8; ++i) values[8 * half + i] = widen<void>(from[i]).x;
  }
}

template <class Element, int Count>
void multiply(float (&sums)[Count], uint64_t a, uint64_t b) {
  self->products.push_back([&sums, a, b, thread = threadIdx.x % 128] {
    float rows[2][16], column[16];
    for (int i = 0; i < 2; ++i) read_row(a, thread / 32 * 16 + thread % 32 / 4 + 8 * i, rows[i]);
    for (int i = 0; i < Count / 2; ++i) {
      read_row(b, i / 2 * 8 + thread % 4 * 2 + i % 2, column);
      for (int row = 0; row < 2; ++row) {
        float& sum = sums[i / 2 * 4 + 2 * row + i % 2];
        sum = std::inner_product(column, column + 16, rows[row], sum);
      }
    }
  });
}

inline void commit_products() {
  self->committed.push_back(std::move(self->products));
  self->products.clear();
  if (host::chance() % 2) {
    for (auto& products : self->committed) host::finish(products);
  }
}

template <int Pending>
void wait_for_products() {
  for (; self->committed.size() > Pending; self->committed.pop_front()) {
    host::finish(self->committed.front());
  }
}

}  // namespace dvdp::hopper
