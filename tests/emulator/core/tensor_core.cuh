// Stands in for csrc/core/tensor_core.cuh.
#pragma once

#include "core/launch.cuh"
#include "tf32_product.h"

namespace meshattn::cuda {

template <class Kernel>
bool has_tensor_cores(Kernel, const Context&) {
  return true;
}

inline float fast_exp2(float exponent) {
  const float result = exp2f(exponent);
  return result < FLT_MIN ? 0 : result;
}

inline float round_to_tf32(float value) {
  return isfinite(value) ? bit_cast<float>((bit_cast<uint32_t>(value) + 0x1000u) & emulator::kTf32Mask)
                         : value;
}

inline void add_tf32_product(float (&sums)[4], const float (&left)[4], const float (&right)[2], CALLER_LINE) {
  emulator::add_tf32_product(sums, left, right, line);
}

}  // namespace meshattn::cuda
