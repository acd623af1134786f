// The CUDA keywords, types and intrinsics that the kernels use, in ordinary C++.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// Aligned as on a GPU, so that the sanitizer build reports a misaligned vector load.
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};
struct alignas(16) int4 {
  int x, y, z, w;
};

namespace emulator {

inline int lane() { return threadIdx.x % 32; }

template <class T>
class LaneValues {
 public:
  LaneValues(unsigned mask, T value, int line) {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    if (mask != 0xffffffffu) fail("only collectives over a full warp are emulated");
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    values_ = exchange(bits, line);
  }

  T operator[](int lane) const {
    T value;
    memcpy(&value, values_ + lane, sizeof value);
    return value;
  }

  template <class Result, class Combine>
  Result fold(Result result, Combine combine) const {
    for (int lane = 0; lane < 32; ++lane) result = combine(result, (*this)[lane], lane);
    return result;
  }

 private:
  const uint64_t* values_;
};

}  // namespace emulator

#define CALLER_LINE int line = __builtin_LINE()

inline void __syncthreads(CALLER_LINE) { emulator::synchronize(emulator::Scope::block, line); }
inline void __syncwarp(unsigned = 0xffffffffu, CALLER_LINE) {
  emulator::synchronize(emulator::Scope::warp, line);
}
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, CALLER_LINE) {
  return emulator::LaneValues(mask, value, line)[(emulator::lane() & ~(width - 1)) | (source & (width - 1))];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped_bits, CALLER_LINE) {
  return emulator::LaneValues(mask, value, line)[emulator::lane() ^ flipped_bits];
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, CALLER_LINE) {
  const int lane = emulator::lane();
  return emulator::LaneValues(mask, value, line)[lane >= distance ? lane - distance : lane];
}

inline unsigned __ballot_sync(unsigned mask, bool vote, CALLER_LINE) {
  return emulator::LaneValues(mask, vote, line).fold(0u, [](unsigned bits, bool set, int lane) {
    return bits | unsigned(set) << lane;
  });
}

inline bool __any_sync(unsigned mask, bool vote, CALLER_LINE) { return __ballot_sync(mask, vote, line) != 0; }

template <class T>
T __reduce_max_sync(unsigned mask, T value, CALLER_LINE) {
  return emulator::LaneValues(mask, value, line).fold(value, [](T a, T b, int) { return std::max(a, b); });
}

template <class T>
T __reduce_min_sync(unsigned mask, T value, CALLER_LINE) {
  return emulator::LaneValues(mask, value, line).fold(value, [](T a, T b, int) { return std::min(a, b); });
}

inline void __stwb(float4* address, float4 value) { *address = value; }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// Fibers switch only at barriers, so plain updates are atomic.
template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

template <class T>
T atomicMin(T* address, T value) {
  return std::exchange(*address, T(std::min(*address, value)));
}

template <class T>
T atomicMax(T* address, T value) {
  return std::exchange(*address, T(std::max(*address, value)));
}
