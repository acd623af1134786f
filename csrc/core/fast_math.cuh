// Float32 functions that take one or a few instructions on a GPU. Other targets get the plain expression.
#pragma once

#include "core/launch.cuh"

namespace meshattn::cuda {

// NaN if `value` is, unlike fmaxf.
__device__ __forceinline__ float clamp_below(float value, float minimum) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(minimum));
  return value;
#else
  return larger(minimum, value);
#endif
}

// Within one unit in the last place and almost always correctly rounded, for `divisor` from 2^-126 to 2^126.
__device__ __forceinline__ float fast_divide(float dividend, float divisor) {
#ifdef __CUDA_ARCH__
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(divisor));
#else
  const float reciprocal = 1 / divisor;
#endif
  const float quotient = dividend * reciprocal;
  return isinf(quotient) ? quotient : fmaf(fmaf(-quotient, divisor, dividend), reciprocal, quotient);
}

}  // namespace meshattn::cuda
