#include "scheduler.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "fiber.h"

namespace emulator {
namespace {

constexpr int kWarpSize = 32;

struct Barrier {
  int members = 0, arrived = 0, line = 0;
  unsigned round = 0;

  void open_if_full() {
    if (arrived > 0 && arrived == members) arrived = 0, ++round;
  }
};

struct Warp {
  Barrier barrier{kWarpSize};
  uint64_t values[2][kWarpSize];  // two rounds, since a lane may reach the next exchange while others read
};

struct Block {
  dim3 index;
  Barrier barrier;
  std::map<const void*, std::vector<char>> shared;
  size_t shared_bytes = 0;
};

struct Thread {
  Fiber fiber;
  unsigned index;
  Warp* warp;
  Block* block;
  const Barrier* awaited;
  unsigned awaited_round;
  bool finished;

  bool can_run() const { return !finished && (!awaited || awaited->round != awaited_round); }
};

struct Launch {
  const std::function<void()>& kernel;
  size_t dynamic_bytes;
  bool cooperative;
  std::mt19937 random;
  Barrier barrier = {};  // of the blocks that run together
  const char* failure = nullptr;
};

int order = 0;
Launch* launch;
Thread* current;
Fiber scheduler;
std::deque<Thread> thread_pool;

std::vector<int> ordered(int count) {
  std::vector<int> sequence(count);
  std::iota(sequence.begin(), sequence.end(), 0);
  if (order == 1) std::reverse(sequence.begin(), sequence.end());
  if (order > 1) std::shuffle(sequence.begin(), sequence.end(), launch->random);
  return sequence;
}

void thread_main() {
  Fiber::arrive_from(scheduler);
  launch->kernel();
  // A warp's barrier keeps its 32 members, so a collective that names an exited lane deadlocks.
  for (Barrier* barrier : {&current->block->barrier, &launch->barrier}) {
    --barrier->members;
    barrier->open_if_full();
  }
  current->finished = true;
  current->fiber.switch_to(scheduler);
}

// Returns whether any lane moved.
bool advance_warp(int warp, const std::vector<int>& lanes) {
  for (bool moved = false;;) {
    bool moved_now = false;
    for (int lane : lanes) {
      current = &thread_pool[warp * kWarpSize + lane];
      if (!current->can_run()) continue;
      threadIdx = dim3(current->index, 0, 0);
      blockIdx = current->block->index;
      scheduler.switch_to(current->fiber);
      if (launch->failure) throw std::runtime_error(launch->failure);
      moved = moved_now = true;
    }
    if (!moved_now) return moved;
  }
}

void run_together(const std::vector<int>& block_ids) {
  const int threads = blockDim.x, total = threads * block_ids.size();
  std::vector<Block> blocks(block_ids.size());
  std::vector<Warp> warps(total / kWarpSize);
  for (size_t slot = 0; slot < blocks.size(); ++slot) {
    const unsigned id = block_ids[slot];
    blocks[slot].index = dim3(id % gridDim.x, id / gridDim.x % gridDim.y, id / gridDim.x / gridDim.y);
    blocks[slot].barrier.members = threads;
  }
  thread_pool.resize(std::max<size_t>(thread_pool.size(), total));
  for (int id = 0; id < total; ++id) {
    Thread& thread = thread_pool[id];
    thread = {thread.fiber, unsigned(id % threads), &warps[id / kWarpSize], &blocks[id / threads], nullptr, 0,
              false};
    thread.fiber.reset(thread_main);
  }
  launch->barrier = {total};
  while (launch->barrier.members > 0) {
    bool moved = false;
    const std::vector<int> lanes = ordered(kWarpSize);
    for (int warp : ordered(warps.size())) moved |= advance_warp(warp, lanes);
    if (!moved) throw std::runtime_error("deadlock: not every thread reached a barrier or warp collective");
  }
}

}  // namespace

void run(dim3 blocks, int threads, size_t shared_bytes, bool cooperative,
         const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  const int64_t block_count = int64_t(blocks.x) * blocks.y * blocks.z;
  const bool grid_fits = block_count > 0 && blocks.y <= 65535 && blocks.z <= 65535 &&
                         (!cooperative || block_count <= kMultiprocessors);
  const bool block_fits =
      threads > 0 && threads <= 1024 && threads % kWarpSize == 0 && shared_bytes <= kSharedBytesLimit;
  if (!grid_fits || !block_fits) throw std::runtime_error("invalid launch shape");

  Launch state{kernel, shared_bytes, cooperative, std::mt19937(order)};
  launch = &state;
  gridDim = blocks;
  blockDim = dim3(threads);
  if (cooperative) return run_together(ordered(block_count));
  for (int block : ordered(block_count)) run_together({block});
}

void synchronize(Scope scope, int line) {
  if (scope == Scope::grid && !launch->cooperative) fail("sync_grid needs a cooperative launch");
  Barrier& barrier = scope == Scope::warp    ? current->warp->barrier
                     : scope == Scope::block ? current->block->barrier
                                             : launch->barrier;
  if (barrier.arrived > 0 && barrier.line != line) fail("threads met at different barriers");
  barrier.line = line;
  current->awaited = &barrier;
  current->awaited_round = barrier.round;
  ++barrier.arrived;
  barrier.open_if_full();
  // The last to arrive yields too, so that the chosen order alone decides who goes on first.
  current->fiber.switch_to(scheduler);
}

const uint64_t* exchange(uint64_t value, int line) {
  uint64_t* values = current->warp->values[current->warp->barrier.round % 2];
  values[current->index % kWarpSize] = value;
  synchronize(Scope::warp, line);
  return values;
}

void* static_shared(const void* declaration, size_t bytes) {
  Block& block = *current->block;
  // NaN hides from a maximum and a huge number from a minimum, so the orders alternate between them.
  const auto [entry, is_new] = block.shared.try_emplace(declaration, bytes, char(order % 2 ? 0x7f : 0xff));
  if (is_new && (block.shared_bytes += bytes) > kSharedBytesLimit) fail("too much shared memory");
  return entry->second.data();
}

void* dynamic_shared() { return static_shared(nullptr, launch->dynamic_bytes); }

void fail(const char* reason) {
  launch->failure = reason;
  current->fiber.switch_to(scheduler);
  __builtin_unreachable();
}

}  // namespace emulator

void emulator_set_order(int order) { emulator::order = order; }
