// Four numbers that move as 128-bit loads and stores. Their address must be a multiple of 16 bytes.
#pragma once

#include "core/launch.cuh"

namespace meshattn::cuda {

template <class T>
struct alignas(16) Quad {
  T at[4];
};

template <class T>
__device__ __forceinline__ Quad<T>& quad(T* address) {
  return *reinterpret_cast<Quad<T>*>(address);
}

template <class T>
__device__ __forceinline__ Quad<T> quad(const T* address) {
  return *reinterpret_cast<const Quad<T>*>(address);
}

}  // namespace meshattn::cuda
