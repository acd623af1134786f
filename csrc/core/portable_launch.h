// Launching small kernels that have one source for the CPU and for CUDA.
//
// Such a kernel is a MESHATTN_DEVICE function in namespace meshattn::MESHATTN_PORTABLE_TARGET. On the CPU,
// one thread runs all of a batch item's work in order.
#pragma once

#ifdef MESHATTN_TARGET
#include "core/threads.h"

#define MESHATTN_PORTABLE_TARGET MESHATTN_TARGET
#define MESHATTN_DEVICE MESHATTN_INLINE

namespace meshattn::MESHATTN_TARGET {

// Both return the previous value.
template <class T>
MESHATTN_DEVICE T atomic_min(T* address, T value) {
  const T previous = *address;
  *address = smaller(previous, value);
  return previous;
}

template <class T>
MESHATTN_DEVICE T atomic_add(T* address, T value) {
  return (*address += value) - value;
}

inline void fill_bytes(void* destination, int value, size_t bytes, const Context&) {
  memset(destination, value, bytes);
}

struct ThreadGroup {
  static constexpr int kLaneCount = 1, kWarpCount = 1;
  void* shared_memory;

  MESHATTN_DEVICE int get_lane() const { return 0; }
  MESHATTN_DEVICE int get_warp() const { return 0; }
  MESHATTN_DEVICE void synchronize() const {}

  template <class Predicate>
  MESHATTN_DEVICE int32_t compact_indices(int32_t size, int32_t* indices, Predicate predicate) const {
    int32_t count = 0;
    for (int32_t index = 0; index < size; ++index) {
      indices[count] = index;
      count += predicate(index);
    }
    return count;
  }
};

template <auto kernel, class... Arguments>
void launch_elements(int64_t batch, int64_t size, const Context& context, Arguments... arguments) {
  parallel_for(batch, context.threads, [&](int64_t item, int) {
    for (int32_t index = 0; index < size; ++index) kernel(item, index, arguments...);
  });
}

template <auto kernel, class... Arguments>
void launch_groups(int64_t batch, size_t shared_bytes, const Context& context, Arguments... arguments) {
  const int64_t stride = round_up(shared_bytes + 1, 64);
  char* memory = context.scratch<char>(context.threads * stride);
  parallel_for(batch, context.threads, [&](int64_t item, int worker) {
    kernel(item, ThreadGroup{memory + worker * stride}, arguments...);
  });
}

}  // namespace meshattn::MESHATTN_TARGET
#else
#include "core/warp.cuh"

#define MESHATTN_PORTABLE_TARGET cuda
#define MESHATTN_DEVICE __device__ __forceinline__

namespace meshattn::cuda {

template <class T>
MESHATTN_DEVICE T atomic_min(T* address, T value) {
  return atomicMin(address, value);
}

template <class T>
MESHATTN_DEVICE T atomic_add(T* address, T value) {
  return atomicAdd(address, value);
}

// The threads that work on one batch item. All of them must call synchronize and compact_indices.
struct ThreadGroup {
  static constexpr int kLaneCount = kWarpSize, kWarpCount = 32;
  void* shared_memory;
  int32_t* warp_counts;

  MESHATTN_DEVICE int get_lane() const { return lane_id(); }
  MESHATTN_DEVICE int get_warp() const { return warp_id(); }
  MESHATTN_DEVICE void synchronize() const { __syncthreads(); }

  // Writes the ascending indices below `size` that satisfy `predicate`, and returns their count.
  // `indices` has room for `size`.
  template <class Predicate>
  MESHATTN_DEVICE int32_t compact_indices(int32_t size, int32_t* indices, Predicate predicate) const {
    const int32_t segment = int32_t(round_up(ceil_divide(size, kWarpCount), kWarpSize));
    const int32_t begin = warp_id() * segment, end = smaller(begin + segment, size);
    int32_t count = 0;
#pragma unroll 4
    for (int32_t index = begin + lane_id(); index < end; index += kWarpSize) count += predicate(index);
    count = warp_sum(count);
    if (lane_id() == 0) warp_counts[warp_id()] = count;
    synchronize();
    const int32_t total = warp_sum(warp_counts[lane_id()]);
    int32_t position = warp_sum(lane_id() < warp_id() ? warp_counts[lane_id()] : 0);
    constexpr int kLoadCount = 4;  // in flight together
    for (int32_t first = begin + lane_id(); first - lane_id() < end; first += kLoadCount * kWarpSize) {
      bool is_selected[kLoadCount];
#pragma unroll
      for (int step = 0; step < kLoadCount; ++step) {
        is_selected[step] = first + step * kWarpSize < end && predicate(first + step * kWarpSize);
      }
#pragma unroll
      for (int step = 0; step < kLoadCount; ++step) {
        const unsigned votes = __ballot_sync(kAllLanes, is_selected[step]);
        const int32_t rank = __popc(votes & ((1u << lane_id()) - 1));
        if (is_selected[step]) indices[position + rank] = first + step * kWarpSize;
        position += __popc(votes);
      }
    }
    synchronize();
    return total;
  }
};

constexpr int kGroupThreads = ThreadGroup::kLaneCount * ThreadGroup::kWarpCount;

template <auto kernel, class... Arguments>
__global__ void run_elements(int64_t batch, int64_t size, Arguments... arguments) {
  const int64_t item = global_thread_id() / size;
  if (item < batch) kernel(item, int32_t(global_thread_id() - item * size), arguments...);
}

template <auto kernel, class... Arguments>
__global__ void __launch_bounds__(kGroupThreads, 1) run_groups(Arguments... arguments) {
  MESHATTN_SHARED(int32_t, warp_counts, ThreadGroup::kWarpCount);
  MESHATTN_DYNAMIC_SHARED(char, memory);
  kernel(blockIdx.x, ThreadGroup{memory, warp_counts}, arguments...);
}

// Calls kernel(item, index, arguments...) for each index below `size` of each batch item.
template <auto kernel, class... Arguments>
void launch_elements(int64_t batch, int64_t size, const Context& context, Arguments... arguments) {
  if (batch * size == 0) return;
  launch(run_elements<kernel, Arguments...>, thread_per_item(batch * size), context, batch, size,
         arguments...);
}

// Calls kernel(item, group, arguments...) on one ThreadGroup for each batch item.
template <auto kernel, class... Arguments>
void launch_groups(int64_t batch, size_t shared_bytes, const Context& context, Arguments... arguments) {
  launch(run_groups<kernel, Arguments...>, {dim3(batch), kGroupThreads, shared_bytes}, context, arguments...);
}

}  // namespace meshattn::cuda
#endif

namespace meshattn::MESHATTN_PORTABLE_TARGET {

// Calls body(index) for each index below `size`, then synchronizes the group.
template <class Body>
MESHATTN_DEVICE void for_each_index(const ThreadGroup& group, int32_t size, Body body) {
  constexpr int kStride = ThreadGroup::kLaneCount * ThreadGroup::kWarpCount;
  const int32_t first = group.get_warp() * ThreadGroup::kLaneCount + group.get_lane();
  for (int32_t index = first; index < size; index += kStride) body(index);
  group.synchronize();
}

}  // namespace meshattn::MESHATTN_PORTABLE_TARGET
