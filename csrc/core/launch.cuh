// Launching kernels, and the few device features that need more than plain CUDA C++.
// The tests replace this file with tests/emulator/core/launch.cuh and run the same .cu files on a CPU.
#pragma once

#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/numerics.h"

#define MESHATTN_SHARED(T, name, count) __shared__ __align__(16) T name[count]
#define MESHATTN_DYNAMIC_SHARED(T, name)                          \
  extern __shared__ __align__(16) unsigned char dynamic_shared[]; \
  T* name = reinterpret_cast<T*>(dynamic_shared)

namespace meshattn::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this error again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline int device_attribute(const Context& context, cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, context.device));
  return value;
}

inline int multiprocessor_count(const Context& context) {
  return device_attribute(context, cudaDevAttrMultiProcessorCount);
}

inline size_t shared_bytes_limit(const Context& context) {
  return device_attribute(context, cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

// The virtual architecture of the code that the device loads for `kernel`: 90 for compute_90.
template <class... Parameters>
int get_compiled_architecture(void (*kernel)(Parameters...), const Context& context) {
  check(cudaSetDevice(context.device));
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion;
}

struct LaunchShape {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
  bool cooperative = false;  // all blocks run at once, at most one per multiprocessor, and may sync_grid()
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), LaunchShape shape, const Context& context,
            Arguments... arguments) {
  // This module has its own copy of the runtime, which has not seen torch choose the device.
  check(cudaSetDevice(context.device));
  if (shape.shared_bytes > 32 * 1024) {
    // Always the same value, so that calls from several threads cannot lower it under one another.
    cudaFuncAttributes fixed;
    check(cudaFuncGetAttributes(&fixed, kernel));
    const int limit = int(shared_bytes_limit(context) - fixed.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  }
  cudaLaunchAttribute cooperative = {};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = shape.blocks;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = reinterpret_cast<cudaStream_t>(context.stream);
  config.attrs = &cooperative;
  config.numAttrs = shape.cooperative ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

inline void fill_bytes(void* destination, int value, size_t bytes, const Context& context) {
  check(cudaSetDevice(context.device));
  check(cudaMemsetAsync(destination, value, bytes, reinterpret_cast<cudaStream_t>(context.stream)));
}

// A barrier and memory fence over all blocks of a cooperative launch.
__device__ inline void sync_grid() { cooperative_groups::this_grid().sync(); }

}  // namespace meshattn::cuda
