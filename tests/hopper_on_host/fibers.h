// A cluster's threads as fibers, which run in a shuffled order until each has to wait.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

namespace host {

using Work = std::function<void()>;

struct Index {
  unsigned x = 0, y = 0;
};

struct Meeting {
  int arrived = 0, held = 0;
};

struct Barrier {
  int arrivals, pending, bytes = 0;
  uint32_t phase = 0;

  void settle() {
    if (pending == 0 && bytes == 0) pending = arrivals, phase ^= 1;
  }
};

struct Block {
  Index index;
  std::vector<uint8_t> memory;
  std::map<uint32_t, Barrier> barriers;
  std::map<int, Meeting> meetings;
  uint32_t shuffled[32][2][32];
  bool running = true;
};

struct Thread {
  Index index;
  Block* block;
  ucontext_t context;
  std::function<bool()> may_go;
  std::vector<Work> copies, products;
  std::deque<std::vector<Work>> committed;
  int shuffles = 0, cluster_arrivals = 0;
  bool ended = false;
};

inline Index grid;
inline std::vector<Block> blocks;
inline std::vector<Thread> threads;
inline std::deque<Work> in_flight;  // what the copy engines have still to do
inline Thread* self;
inline ucontext_t scheduler;
inline std::minstd_rand chance;
inline bool faulted;

inline void wait_until(std::function<bool()> condition) {
  if (condition()) return;
  self->may_go = std::move(condition);
  swapcontext(&self->context, &scheduler);
}

inline void meet(int name, int count) {
  Meeting& meeting = self->block->meetings[name];
  const int held = meeting.held;
  if (++meeting.arrived == count) meeting = {0, held + 1};
  wait_until([&meeting, held] { return meeting.held != held; });
}

inline void meet_warp() { meet(100 + self->index.x / 32, 32); }

inline void finish(std::vector<Work>& works) {
  for (const Work& work : works) work();
  works.clear();
}

// False after a deadlock, or if a block has left a copy or a reader of its memory behind.
inline bool run_cluster(const Work& kernel, unsigned size, unsigned row, int count, size_t bytes) {
  constexpr size_t kStack = 1 << 16;
  static Work body;
  body = kernel, faulted = false;
  blocks = std::vector<Block>(size), threads = std::vector<Thread>(size * count);
  const std::unique_ptr<char[]> stacks(new char[threads.size() * kStack]);
  for (unsigned i = 0; i < threads.size(); ++i) {
    Thread& thread = threads[i];
    thread.index.x = i % count, thread.block = &blocks[i / count];
    getcontext(&thread.context);
    thread.context.uc_stack = {&stacks[i * kStack], 0, kStack}, thread.context.uc_link = &scheduler;
    makecontext(&thread.context, [] { body(), self->ended = true; }, 0);
  }
  for (unsigned i = 0; i < size; ++i) {
    blocks[i].index = {i, row}, blocks[i].memory.assign(bytes + 1024, 0xFF);
  }
  std::vector<int> warps(threads.size() / 32);
  std::iota(warps.begin(), warps.end(), 0);
  while (true) {
    // A warp runs for as long as it can, so it gets as far ahead as its barriers allow.
    std::shuffle(warps.begin(), warps.end(), chance);
    bool moved = false;
    for (const int warp : warps) {
      for (int lane = 0, idle = 0; idle < 32; lane = (lane + 1) % 32, ++idle) {
        self = &threads[32 * warp + lane];
        if (self->ended || (self->may_go && !self->may_go())) continue;
        swapcontext(&scheduler, &self->context);
        moved = true, idle = -1;
      }
      const auto first = threads.begin() + 32 * warp / count * count;
      first->block->running = std::any_of(first, first + count, [](auto& t) { return !t.ended; });
    }
    if (moved) continue;
    if (in_flight.empty()) break;
    in_flight.front()();
    in_flight.pop_front();
  }
  return !faulted && std::none_of(blocks.begin(), blocks.end(), [](auto& b) { return b.running; });
}

}  // namespace host
