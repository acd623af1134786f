// What the tensor-core backward kernel leaves for the reduction kernel.
//
// An edge's key term is the gradient before its first ReLU. It is added to the gradient of the neighbor's
// key, whose warp computes it, and subtracted from that of the center's, which another warp may own.
#pragma once

#include "edge_attention/warp_tile.cuh"

namespace meshattn::cuda {

// A block's partial sums are laid out as in ParameterLayout, with only its own group of channels in w3.
constexpr int kPartialW2 = kWidthStep, kPartialB2 = kPartialW2 + kWidthStep * kWidthStep;
constexpr int kPartialW3 = kPartialB2 + kWidthStep;

MESHATTN_INLINE constexpr int get_partial_size(int group_width) {
  return kPartialW3 + group_width * kWidthStep;
}

struct BackwardWorkspace {
  // (groups, edge_count + nodes, instances, kWidthStep): each entry's key term, then each node's own sum.
  // Null if those sums are already the gradient, which is then written directly.
  float* key_terms;
  float* partial_sums;   // (groups, group_blocks, partial size)
  int* reverse_entries;  // (edge_count), for a mesh
  int* invalid_flags;    // (groups, group_blocks), for a mesh: whether the block found a fault in the ring
  int edge_count;        // 0 if a tile holds whole windows, whose key terms never leave the warp
  const float* saved_output;  // the third array of the statistics
  int group_width, group_count, group_blocks;

  // The row of key_terms. A node's own sum is entry edge_count + node.
  __device__ __forceinline__ unsigned get_term_row(const Tiling& tiling, unsigned group, unsigned entry,
                                                   unsigned instance) const {
    return (group * (edge_count + tiling.node_count) + entry) * tiling.instance_count + instance;
  }
};

// Computes the gradients of the keys and the parameters from `workspace`.
void launch_reduction(const EdgeAttentionBackward<float>& args, const Tiling& tiling,
                      const BackwardWorkspace& workspace, const Context& context);

}  // namespace meshattn::cuda
