// A block's working set: a tile of up to 32 rows, whose edges pass through shared memory in rounds.
//
// The hidden layers run with a thread per edge. The last layer and the softmax run with a thread per row and
// channel, which makes the accesses to values coalesced. A typical tile needs one round.
#pragma once

#include "edge_attention/reverse_edges.cuh"
#include "edge_attention/tile_plan.cuh"

namespace meshattn::cuda {

constexpr int kChannelGroup = 32;

// Whether a tile's rows are the centres of its edges, or the neighbours that those centres attend to.
enum class Role { centre, neighbour };

struct SlotSpan {
  int begin, end;
};

// Threads side by side on a group of channels, and as many rows at once as then fit in the block.
struct ChannelLanes {
  int width;  // of the group, rounded up to whole quads
  int rows_at_once, row;
  int lane;  // the thread's channel within the group
  int64_t channel;
  bool has_channel;

  __device__ __forceinline__ ChannelLanes(int64_t first_channel, int64_t channels)
      : width(int(round_up(smaller<int64_t>(channels - first_channel, kChannelGroup), 4))),
        rows_at_once(blockDim.x / width),
        row(threadIdx.x / width),
        lane(threadIdx.x % width),
        channel(first_channel + lane),
        has_channel(channel < channels) {
    if (row >= rows_at_once) row = kWarpSize;  // left-over threads, past the end of any tile
  }
};

template <class T>
__device__ __forceinline__ T compute_logit(const AttentionInputs<T>& in, const T* second_hidden,
                                           int64_t channel) {
  T sum = 0;
#pragma unroll 4
  for (int unit = 0; unit < in.second_width; unit += 4) {
    const Quad<T> units = quad(second_hidden + unit);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sum = multiply_add(units.at[i], in.w3[(unit + i) * in.channels + channel], sum);
  }
  return sum;
}

// The whole block calls open_tile and load_round together. Each has a barrier on entry and on exit.
template <class T>
struct EdgeBlock {
  const AttentionInputs<T>& in;
  const TilePlan& plan;
  TileIndex& index;
  SlotRows<T> first_hidden, second_hidden;
  int rows = 0, slots = 0;  // in this tile, and in this round
  int64_t round_begin = 0;

  __device__ __forceinline__ EdgeBlock(const AttentionInputs<T>& in, const TilePlan& plan, TileIndex& index,
                                       T* shared)
      : in(in),
        plan(plan),
        index(index),
        first_hidden{shared, int(in.first_width)},
        second_hidden{first_hidden[plan.slots], int(in.second_width)} {}

  __device__ __forceinline__ int64_t edges() const { return index.first_edges[rows]; }

  __device__ __forceinline__ int64_t global_row(int row) const {
    return index.origins[row] + index.nodes[row] * in.sites;
  }

  // The slots of this round that belong to a row.
  __device__ __forceinline__ SlotSpan slots_of(int row) const {
    const auto clamped = [&](int64_t edge) {
      return int(smaller<int64_t>(larger<int64_t>(edge - round_begin, 0), slots));
    };
    return {clamped(index.first_edges[row]), clamped(index.first_edges[row + 1])};
  }

  // Tiles count through each instance's nodes in turn, so a tile's rows tend to share their neighbours.
  __device__ __forceinline__ void open_tile(int64_t tile) {
    rows = int(smaller<int64_t>(plan.rows, row_count(in) - tile * plan.rows));
    __syncthreads();
    if (warp_id() == 0) {
      const int row = lane_id();
      int64_t edges = 0;
      if (row < rows) {
        const int64_t position = tile * plan.rows + row, node = position % in.nodes;
        const Span entries = entries_of(in, node);
        index.origins[row] = first_row(in, position / in.nodes);
        index.nodes[row] = node;
        index.first_entries[row] = entries.begin;
        edges = entries.end - entries.begin;
      }
      index.first_edges[row + 1] = running_sum(edges);
      if (row == 0) index.first_edges[0] = 0;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void load_round(int64_t first_edge, Role role) {
    round_begin = first_edge;
    slots = int(smaller<int64_t>(plan.slots, edges() - first_edge));
    __syncthreads();
    if (int(threadIdx.x) < slots) {
      run_first_layer(threadIdx.x, role);
      run_second_layer(threadIdx.x);
    }
    __syncthreads();
  }

 private:
  __device__ __forceinline__ int row_of(int64_t edge) const {
    int row = 0;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2) {
      if (index.first_edges[row + step] <= edge) row += step;
    }
    return row;
  }

  __device__ __forceinline__ void run_first_layer(int slot, Role role) const {
    const int64_t edge = round_begin + slot;
    const int row = row_of(edge);
    const int64_t node = index.nodes[row];
    const int64_t far_node = node_at(in, index.first_entries[row] + edge - index.first_edges[row]);
    const int64_t near_row = global_row(row);
    const int64_t far_row = far_node < 0 ? -1 : index.origins[row] + far_node * in.sites;
    index.far_rows[slot] = far_row;

    const bool has_difference = far_node >= 0 && far_node != node;
    // Reverse edges are found by symmetry. Where it fails, NaN is better than a wrong gradient.
    const bool is_one_way =
        role == Role::neighbour && has_difference && in.offsets && find_entry(in, far_node, node) < 0;
    const int64_t centre = role == Role::centre ? near_row : far_row;
    const int64_t neighbour = role == Role::centre ? far_row : near_row;
    const int width = first_hidden.width;
#pragma unroll 4
    for (int unit = 0; unit < width; unit += 4) {
      const Quad<T> centre_key = has_difference ? quad(in.keys + centre * width + unit) : Quad<T>{};
      const Quad<T> key = has_difference ? quad(in.keys + neighbour * width + unit) : Quad<T>{};
      Quad<T> units = quad(in.b1 + unit);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        units.at[i] = is_one_way ? T(NAN) : first_layer(key.at[i], centre_key.at[i], units.at[i]);
      }
      quad(first_hidden[slot] + unit) = units;
    }
  }

  __device__ __forceinline__ void run_second_layer(int slot) const {
    multiply_row(first_hidden[slot], first_hidden.width, in.w2, second_hidden.width,
                 [&](int unit, Quad<T> sums) {
                   const Quad<T> bias = quad(in.b2 + unit);
#pragma unroll
                   for (int i = 0; i < 4; ++i) sums.at[i] = relu(sums.at[i] + bias.at[i]);
                   quad(second_hidden[slot] + unit) = sums;
                 });
  }
};

}  // namespace meshattn::cuda
