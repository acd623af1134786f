// A batched merge sort of 64-bit keys, for lists whose sizes are known only on the device.
#pragma once

#include "core/arena.h"

namespace meshattn::cuda {

struct KeyLists {
  int64_t batch, capacity;  // 1 <= capacity <= 2^30
  int32_t* sizes;           // (batch)
  uint64_t* keys;           // (batch, capacity): distinct within a list
  uint64_t* buffer;         // like keys

  static KeyLists allocate(Arena& arena, int64_t batch, int64_t capacity) {
    return {batch, capacity, arena.take<int32_t>(batch), arena.take<uint64_t>(batch * capacity),
            arena.take<uint64_t>(batch * capacity)};
  }
};

// Sorts each list in ascending order. Overwrites both arrays, and returns the one that holds the result.
const uint64_t* sort_keys(const KeyLists& lists, const Context& context);

}  // namespace meshattn::cuda
