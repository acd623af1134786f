// What the tensor-core forward kernel saves for the backward kernel: three arrays in the shape of the values.
//
// The first holds exp(-log-sum-exp) of each row and channel, so that a weight is exp(logit) times it. That
// has full precision, which a float32 logarithm would not. A tile whose sums would leave the range of float32
// subtracts each softmax's largest logit first. It stores those in the second array, which is otherwise never
// touched, and sets the sign bits in the first.
//
// The third is a copy of the output, which the caller is free to change in place.
#pragma once

#include "core/fast_math.cuh"
#include "core/tensor_core.cuh"
#include "edge_attention/edge_math.h"
#include "edge_attention/fragment.cuh"

namespace meshattn::cuda {

__device__ __forceinline__ float fast_exp(float exponent) { return fast_exp2(exponent * kLog2E<float>); }

// Returns the softmax weights of `logits`, where `inverse_totals` were loaded from `rows` of the first array.
template <int kChannels>
__device__ __forceinline__ Fragment<kChannels> compute_weights(Fragment<kChannels> logits,
                                                               const Fragment<kChannels>& inverse_totals,
                                                               ColumnRange<kChannels> channels, RowPair rows,
                                                               const float* second_array) {
  const bool is_shifted[2] = {signbit(inverse_totals.at[0][0]), signbit(inverse_totals.at[1][0])};
  if (is_shifted[0] || is_shifted[1]) {
    const Fragment<kChannels> max_logits = channels.load(second_array, rows);
    logits.for_each([&](int half, int element) {
      if (is_shifted[half]) logits.at[half][element] -= max_logits.at[half][element];
    });
  }
  Fragment<kChannels> weights;
  weights.for_each([&](int half, int element) {
    weights.at[half][element] = fast_exp(logits.at[half][element]) * fabsf(inverse_totals.at[half][element]);
  });
  return weights;
}

}  // namespace meshattn::cuda
