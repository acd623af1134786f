// The general forward kernel. The backward pass runs it too, for each softmax's statistics.
#pragma once

#include "edge_attention/edge_block.cuh"
#include "edge_attention/online_softmax.cuh"

namespace meshattn::cuda {

template <class T>
struct OnlineSoftmax {
  T largest = -kInfinity<T>, total = 0, weighted_sum = 0;

  __device__ __forceinline__ void add(T logit, T value) {
    add_softmax_term(logit, value, largest, total, weighted_sum,
                     [](T exponent) { return relative_weight<T>(exponent, T(0)); });
  }

  __device__ __forceinline__ T output() const { return weighted_sum / total; }
};

// Calls finish(element, softmax) for every row and channel. blockIdx.y picks the groups of channels.
template <class T, class Finish>
__global__ void __launch_bounds__(kEdgeThreads, 1)
    attend(AttentionInputs<T> in, TilePlan plan, Finish finish) {
  MESHATTN_SHARED(TileIndex, index, 1);
  MESHATTN_DYNAMIC_SHARED(T, shared);
  EdgeBlock<T> block(in, plan, *index, shared);
  for (int64_t tile = blockIdx.x; tile < plan.tiles; tile += gridDim.x) {
    block.open_tile(tile);
    block.load_round(0, Role::centre);
    for (int64_t group = blockIdx.y; group * kChannelGroup < in.channels; group += gridDim.y) {
      const ChannelLanes lanes(group * kChannelGroup, in.channels);
      for (int first = 0; first < block.rows; first += lanes.rows_at_once) {
        const int row = first + lanes.row;
        const bool active = row < block.rows && lanes.has_channel;
        const int64_t end = index->first_edges[smaller(first + lanes.rows_at_once, block.rows)];
        OnlineSoftmax<T> softmax;
        for (int64_t edge = index->first_edges[first]; edge < end; edge = block.round_begin + block.slots) {
          if (edge < block.round_begin || edge >= block.round_begin + block.slots) {
            block.load_round(edge, Role::centre);
          }
          if (!active) continue;
          const SlotSpan span = block.slots_of(row);
          for (int slot = span.begin; slot < span.end; ++slot) {
            const int64_t neighbour = index->far_rows[slot];
            if (neighbour < 0) continue;
            softmax.add(compute_logit(in, block.second_hidden[slot], lanes.channel),
                        in.values[neighbour * in.channels + lanes.channel]);
          }
        }
        if (active) finish(block.global_row(row) * in.channels + lanes.channel, softmax);
      }
    }
  }
}

template <class T, class Finish>
void launch_attend(const AttentionInputs<T>& in, Finish finish, const Context& context) {
  const TilePlan plan = plan_tiles(in, 0, context);
  // Splitting the channels repeats the hidden layers, so it goes only as far as filling the GPU needs.
  const int64_t splits =
      smaller(ceil_divide(in.channels, kChannelGroup),
              ceil_divide(2 * kResidentThreads / kEdgeThreads * multiprocessor_count(context), plan.tiles));
  const LaunchShape grid{dim3(smaller<int64_t>(plan.tiles, INT32_MAX), splits), kEdgeThreads,
                         plan.shared_bytes};
  launch(attend<T, Finish>, grid, context, in, plan, finish);
}

}  // namespace meshattn::cuda
