// Float32 matrix products on tensor cores (3xTF32): each operand is a TF32 value plus a TF32 remainder, and
// the product of the two remainders is dropped. core/tensor_core.cuh gives the fragments' layouts. Permuting
// k in A and B alike lets an accumulator fragment serve as an A fragment.
#pragma once

#include "core/tensor_core.cuh"

namespace meshattn::cuda {

// `truncate` is the cheaper split, with a relative error per operand of up to 2^-21, always toward zero.
// `nearest` halves that bound and has no bias.
enum class Tf32Split { truncate, nearest };

struct SplitValue {
  float high, low;
};

// Tensor cores ignore the low 13 bits of an operand, so neither part needs to be masked. The remainder of an
// infinite value is NaN.
template <Tf32Split kSplit = Tf32Split::truncate>
__device__ __forceinline__ SplitValue split_value(float value) {
  constexpr uint32_t kTf32Mask = 0xffffe000u;
  if constexpr (kSplit == Tf32Split::truncate) {
    return {value, value - bit_cast<float>(bit_cast<uint32_t>(value) & kTf32Mask)};
  } else {
    // Half the instructions of round_to_tf32. A NaN may be lost from `high`, but not from the remainder.
    const float high = bit_cast<float>((bit_cast<uint32_t>(value) + 0x1000u) & kTf32Mask);
    return {high, value - high};
  }
}

struct FragmentA {
  float high[4], low[4];
};

template <Tf32Split kSplit = Tf32Split::truncate>
__device__ __forceinline__ FragmentA split_a(float a0, float a1, float a2, float a3) {
  const SplitValue s0 = split_value<kSplit>(a0), s1 = split_value<kSplit>(a1);
  const SplitValue s2 = split_value<kSplit>(a2), s3 = split_value<kSplit>(a3);
  return {{s0.high, s1.high, s2.high, s3.high}, {s0.low, s1.low, s2.low, s3.low}};
}

// A B fragment as (high 0, high 1, low 0, low 1), so that one 16-byte load reads a stored one.
template <Tf32Split kSplit = Tf32Split::truncate>
__device__ __forceinline__ float4 split_b(float b0, float b1) {
  const SplitValue s0 = split_value<kSplit>(b0), s1 = split_value<kSplit>(b1);
  return {s0.high, s1.high, s0.low, s1.low};
}

// sums (16 x 8) += a (16 x 8) b (8 x 8), smallest terms first. Tensor cores truncate when they accumulate, so
// a long sum should be taken in short chunks that are added in float32.
__device__ __forceinline__ void add_split_product(float (&sums)[4], const FragmentA& a, float4 b) {
  const float high[2] = {b.x, b.y}, low[2] = {b.z, b.w};
  add_tf32_product(sums, a.low, high);
  add_tf32_product(sums, a.high, low);
  add_tf32_product(sums, a.high, high);
}

}  // namespace meshattn::cuda
