// Adds up the blocks' partial sums of the parameter gradients, in a fixed order and in double precision.
#pragma once

#include "core/launch.cuh"

namespace meshattn::cuda {

// Eight parameters fill a memory sector, and a block's threads divide the partial sums of those eight.
constexpr int kParametersPerBlock = 8, kReductionThreads = 256;

// The whole block calls this, each thread for parameter threadIdx.x % kParametersPerBlock, whose `count`
// partial sums are `stride` apart. The first kParametersPerBlock threads get the totals.
template <class T>
__device__ __forceinline__ T add_partial_sums(const T* partial_sums, int count, int64_t stride) {
  constexpr int kParts = kReductionThreads / kParametersPerBlock;
  MESHATTN_SHARED(double, parts, kReductionThreads);
  double sum = 0;
#pragma unroll 4
  for (int index = threadIdx.x / kParametersPerBlock; index < count; index += kParts) {
    sum += partial_sums[index * stride];
  }
  parts[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x < kParametersPerBlock) {
    for (int part = 1; part < kParts; ++part) sum += parts[part * kParametersPerBlock + threadIdx.x];
  }
  return T(sum);
}

}  // namespace meshattn::cuda
