// A histogram of the upper 15 bits of non-negative floats, at three resolutions, so that a warp finds an
// order statistic with one load a level.
#pragma once

#include "core/warp.cuh"

namespace meshattn::cuda {

struct DistanceHistogram {
  static constexpr int kLevelCount = 3, kLevelBits = 5, kValueBits = 31;

  // A level starts at the index that equals its number of bins.
  int32_t bins[2 << kLevelCount * kLevelBits];

  __device__ __forceinline__ void add(int32_t distance_bits) {
#pragma unroll
    for (int bits = kLevelBits; bits <= kLevelCount * kLevelBits; bits += kLevelBits)
      atomicAdd(bins + (1 << bits) + (distance_bits >> (kValueBits - bits)), 1);
  }

  // The lower edge of the bin with the `rank`-th largest value, counted from 1. That value must exist.
  // All lanes call it together.
  __device__ __forceinline__ int32_t find_lower_bound(int32_t rank) const {
    int32_t bin = 0;
#pragma unroll
    for (int bits = kLevelBits; bits <= kLevelCount * kLevelBits; bits += kLevelBits) {
      const int32_t last_bin = bin * kWarpSize + kWarpSize - 1;
      const int32_t count = bins[(1 << bits) + last_bin - lane_id()], total = running_sum(count);
      const int lane = __ffs(__ballot_sync(kAllLanes, total >= rank)) - 1;
      rank -= __shfl_sync(kAllLanes, total - count, lane);
      bin = last_bin - lane;
    }
    return bin << (kValueBits - kLevelCount * kLevelBits);
  }
};

}  // namespace meshattn::cuda
