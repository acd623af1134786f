// The edge MLP on tensor cores, for hidden widths of kWidthStep and one group of channels. Both passes call
// it, and rely on getting the same bits for the same edge.
#pragma once

#include "core/fast_math.cuh"
#include "edge_attention/fragment_product.cuh"
#include "edge_attention/warp_tile.cuh"

namespace meshattn::cuda {

using HiddenFragment = Fragment<kWidthStep>;

__device__ __forceinline__ ColumnRange<kWidthStep> get_key_columns() { return {0, kWidthStep}; }

template <int kChannels>
__device__ __forceinline__ ColumnRange<kChannels> get_group_channels(const AttentionInputs<float>& in) {
  return {blockIdx.y * kChannels, unsigned(in.channels)};
}

template <int kChannels>
__device__ __forceinline__ float get_group_weight(const AttentionInputs<float>& in, int unit, int column) {
  const ColumnRange<kChannels> channels = get_group_channels<kChannels>(in);
  return in.w3[unit * channels.column_count + channels.get_source_column(column)];
}

// Resides in shared memory.
//
// A unit of the second layer whose bias outweighs its weights adds nearly the same amount to every logit,
// which the softmax ignores but tensor cores truncate the other terms against. So the activations are
// computed less a constant shift, which for most units is 0. The gradient of w3 does not change either, since
// a softmax's gradients sum to 0.
template <int kChannels>
struct EdgeMlp {
  SplitMatrix<kWidthStep, kWidthStep> w2;
  SplitMatrix<kWidthStep, kChannels> w3;
  FloatVector<4> b1[4], shifted_b2[4], min_activations[4];

  // The whole block calls this, and then needs a barrier.
  __device__ __forceinline__ void fill(const AttentionInputs<float>& in) {
    // The shift is a lower bound of the activation while those of the first layer are at most this.
    constexpr float kTypicalMaxActivation = 8;
    constexpr int kParts = kTileThreads / kWidthStep;
    const int unit = threadIdx.x / kParts;
    const float first_bias = in.b1[unit], second_bias = in.b2[unit];
    float weight_norm = 0;
#pragma unroll
    for (int first = 0; first < kWidthStep; first += kParts) {
      weight_norm += fabsf(in.w2[(first + threadIdx.x % kParts) * kWidthStep + unit]);
    }
    w2.template fill<kTileWarps>([&](int row, int column) { return in.w2[row * kWidthStep + column]; });
    w3.template fill<kTileWarps>(
        [&](int row, int column) { return get_group_weight<kChannels>(in, row, column); });
    const float shift = fmaxf(second_bias - kTypicalMaxActivation * warp_sum<kParts>(weight_norm), 0);
    if (threadIdx.x % kParts > 0) return;
    b1[unit / 4].at[unit % 4] = first_bias;
    shifted_b2[unit / 4].at[unit % 4] = second_bias - shift;
    min_activations[unit / 4].at[unit % 4] = -shift;
  }

  __device__ __forceinline__ HiddenFragment run_first_layer(const HiddenFragment& neighbor_keys,
                                                            const HiddenFragment& center_keys) const {
    const FloatVector<4> bias = b1[get_lane_in_group()];
    HiddenFragment hidden;
    HiddenFragment::for_each([&](int half, int unit) {
      hidden.at[half][unit] =
          clamp_below(neighbor_keys.at[half][unit] - center_keys.at[half][unit] + bias.at[unit], 0);
    });
    return hidden;
  }

  __device__ __forceinline__ HiddenFragment run_second_layer(const HiddenFragment& first_hidden) const {
    const FloatVector<4> bias = shifted_b2[get_lane_in_group()],
                         minimum = min_activations[get_lane_in_group()];
    HiddenFragment hidden = w2.multiply(first_hidden);
    HiddenFragment::for_each([&](int half, int unit) {
      hidden.at[half][unit] = clamp_below(hidden.at[half][unit] + bias.at[unit], minimum.at[unit]);
    });
    return hidden;
  }

  // The logits of inactive rows are minus infinity.
  __device__ __forceinline__ Fragment<kChannels> compute_logits(const HiddenFragment& second_hidden,
                                                                const bool (&is_active)[2]) const {
    return w3.multiply(second_hidden,
                       {is_active[0] ? 0.0f : -kInfinity<float>, is_active[1] ? 0.0f : -kInfinity<float>});
  }
};

}  // namespace meshattn::cuda
