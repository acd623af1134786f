// The tensor cores' TF32 instructions, from sm_80 on.
// The tests replace this file with tests/emulator/core/tensor_core.cuh, which only imitates them.
#pragma once

#include "core/launch.cuh"

namespace meshattn::cuda {

// Whether the device runs `kernel` from code compiled for sm_80 or later. Launch a kernel that calls
// round_to_tf32 or add_tf32_product only if it does.
template <class... Parameters>
bool has_tensor_cores(void (*kernel)(Parameters...), const Context& context) {
  return get_compiled_architecture(kernel, context) >= 80;
}

// 2^exponent in one instruction, to a relative error of 2^-22. Subnormal results become zero.
__device__ __forceinline__ float fast_exp2(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// To 11 significant bits, with ties away from zero.
__device__ __forceinline__ float round_to_tf32(float value) {
#if __CUDA_ARCH__ >= 800
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
#else
  __trap();
  return value;
#endif
}

// sums (16 x 8) += left (16 x 8) right (8 x 8), over a full warp. The sums are truncated, not rounded.
//
// With g = lane / 4 and t = lane % 4, a lane holds these (row, column) entries:
//   left   (g, t)   (g + 8, t)   (g, t + 4)   (g + 8, t + 4)
//   right  (t, g)   (t + 4, g)
//   sums   (g, 2t)  (g, 2t + 1)  (g + 8, 2t)  (g + 8, 2t + 1)
__device__ __forceinline__ void add_tf32_product(float (&sums)[4], const float (&left)[4],
                                                 const float (&right)[2]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(left[0])), "r"(__float_as_uint(left[1])), "r"(__float_as_uint(left[2])),
        "r"(__float_as_uint(left[3])), "r"(__float_as_uint(right[0])), "r"(__float_as_uint(right[1])));
#else
  __trap();
#endif
}

}  // namespace meshattn::cuda
