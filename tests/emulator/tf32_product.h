// The m16n8k8 TF32 matrix instruction. NVIDIA leaves its rounding unspecified, so this is a pessimistic
// model: every term is truncated one bit below the last digit of the largest term, and the sum is truncated
// again.
#pragma once

#include <cstdint>

namespace emulator {

constexpr uint32_t kTf32Mask = 0xffffe000u;

// A warp collective. The fragments are laid out as in csrc/core/tensor_core.cuh.
void add_tf32_product(float (&sums)[4], const float (&left)[4], const float (&right)[2], int line);

}  // namespace emulator
