// Conversions between float32 and the bits of an IEEE float16.
// The tests replace this file with tests/emulator/core/float16.cuh.
#pragma once

#include "core/launch.cuh"

namespace meshattn::cuda {

__device__ __forceinline__ float decode_float16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to nearest, with ties to even.
__device__ __forceinline__ uint16_t encode_float16(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

}  // namespace meshattn::cuda
