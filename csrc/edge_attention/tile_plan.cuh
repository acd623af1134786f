// How the general CUDA kernels divide their work.
#pragma once

#include "edge_attention/block_product.cuh"
#include "edge_attention/edge_math.h"

namespace meshattn::cuda {

// The grids are sized for kResidentThreads threads per multiprocessor.
constexpr int kEdgeThreads = 128, kResidentThreads = 512;

struct TileIndex {
  int64_t origins[kWarpSize], nodes[kWarpSize], first_entries[kWarpSize];
  int64_t first_edges[kWarpSize + 1];
  int64_t far_rows[kEdgeThreads];  // the other end of each slot's edge, or -1
};

struct TilePlan {
  int rows, slots;  // per tile and per round
  int64_t tiles;
  size_t shared_bytes;
};

// `extra_elements` is what the kernel keeps per slot besides the two hidden layers.
template <class T>
TilePlan plan_tiles(const AttentionInputs<T>& in, int extra_elements, const Context& context) {
  constexpr size_t kSharedBytesPerThread = 480;
  const size_t budget =
      smaller(kEdgeThreads * kSharedBytesPerThread, shared_bytes_limit(context) - sizeof(TileIndex));
  const size_t slot_bytes =
      sizeof(T) * (SlotRows<T>::pitch(in.first_width) + SlotRows<T>::pitch(in.second_width) + extra_elements);
  const int64_t slots = smaller<int64_t>(kEdgeThreads, budget / slot_bytes);
  // Degrees vary on a mesh, so its tiles aim an eighth short of a full round.
  const int64_t fitting =
      in.offsets ? (slots - slots / 8) * in.nodes / (in.neighbour_count + 1) : slots / in.nodes;
  const int64_t rows = smaller<int64_t>(larger<int64_t>(fitting, 1), kWarpSize);
  return {int(rows), int(slots), ceil_divide(row_count(in), rows), slots * slot_bytes};
}

}  // namespace meshattn::cuda
