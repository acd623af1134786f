// A kernel with faults that can be switched on, to show that the emulator notices them.
#include "core/warp.cuh"

namespace meshattn::cuda {
namespace {

enum Fault { kNone, kMissingBarrier, kDivergentShuffle, kSharedOverrun };

constexpr int kThreads = 64;

__global__ void reverse_values(float* values, int fault) {
  MESHATTN_SHARED(float, staged, kThreads);
  staged[threadIdx.x + (fault == kSharedOverrun)] = values[threadIdx.x];
  if (fault != kMissingBarrier) __syncthreads();
  if (fault == kDivergentShuffle && lane_id() < 16) warp_sum(1.0f);
  values[threadIdx.x] = staged[kThreads - 1 - threadIdx.x];
}

}  // namespace

// Returns whether the launch completed.
extern "C" __attribute__((visibility("default"))) bool reverse_with_fault(float* values, int fault) {
  try {
    launch(reverse_values, {dim3(1), kThreads}, Context{}, values, fault);
  } catch (const std::runtime_error&) {
    return false;
  }
  return true;
}

}  // namespace meshattn::cuda
