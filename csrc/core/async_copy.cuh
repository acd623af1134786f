// Copies from global to shared memory that bypass registers from sm_80 on, and are synchronous before it.
// The tests replace this file with tests/emulator/core/async_copy.cuh.
#pragma once

#include <cuda_pipeline.h>

#include "core/launch.cuh"

namespace meshattn::cuda {

// One thread's copies, in batches that complete in order. Other threads see them after a barrier.
struct AsyncCopyQueue {
  __device__ __forceinline__ void enqueue_copy(float4* shared_destination, const float4* global_source) {
    __pipeline_memcpy_async(shared_destination, global_source, sizeof(float4));
  }

  __device__ __forceinline__ void commit_batch() { __pipeline_commit(); }

  // Waits for all committed batches but the latest kPendingCount.
  template <int kPendingCount>
  __device__ __forceinline__ void wait_for_batches() {
    __pipeline_wait_prior(kPendingCount);
  }
};

}  // namespace meshattn::cuda
