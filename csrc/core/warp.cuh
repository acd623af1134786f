// Numbering threads, and sums and extremes over a full warp. Every lane must call those, and gets a result.
#pragma once

#include <type_traits>

#include "core/launch.cuh"

namespace meshattn::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarpSize; }

__device__ __forceinline__ int warp_id() { return threadIdx.x / kWarpSize; }

__device__ __forceinline__ int64_t global_thread_id() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

inline LaunchShape thread_per_item(int64_t items) {
  constexpr int kThreads = 256;
  return {dim3(ceil_divide(items, kThreads)), kThreads};
}

// The sum over this lane and those before it.
template <class T>
__device__ __forceinline__ T running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

// Reduces within each aligned group of `width` lanes.
template <int width = kWarpSize, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int offset = width / 2; offset > 0; offset /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, offset));
  }
  return value;
}

template <int width = kWarpSize, class T>
__device__ __forceinline__ T warp_sum(T value) {
  return warp_reduce<width>(value, [](T a, T b) { return a + b; });
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
template <int width, class T>
constexpr bool kHasReduceInstruction = false;
#else
template <int width, class T>
constexpr bool kHasReduceInstruction = width == kWarpSize && std::is_integral_v<T> && sizeof(T) == 4;
#endif

template <int width = kWarpSize, class T>
__device__ __forceinline__ T warp_max(T value) {
  if constexpr (kHasReduceInstruction<width, T>) {
    return __reduce_max_sync(kAllLanes, value);
  } else {
    return warp_reduce<width>(value, [](T a, T b) { return larger(a, b); });
  }
}

template <int width = kWarpSize, class T>
__device__ __forceinline__ T warp_min(T value) {
  if constexpr (kHasReduceInstruction<width, T>) {
    return __reduce_min_sync(kAllLanes, value);
  } else {
    return warp_reduce<width>(value, [](T a, T b) { return smaller(a, b); });
  }
}

}  // namespace meshattn::cuda
