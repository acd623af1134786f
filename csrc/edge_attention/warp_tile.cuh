// How the tensor-core kernels divide their work. A warp takes a tile of up to 16 rows and one group of
// channels, which blockIdx.y selects, and visits one edge of each row per step.
#pragma once

#include "edge_attention/edge_math.h"
#include "edge_attention/fragment.cuh"

namespace meshattn::cuda {

constexpr int kTileWarps = 4, kTileThreads = kTileWarps * kWarpSize;
constexpr int kNarrowGroup = 8, kWideGroup = 32;

inline int64_t get_group_count(int64_t channel_count) { return ceil_divide(channel_count, kWideGroup); }

struct Tiling {
  int instance_count, node_count, site_count, row_count;
  int tile_rows, tile_count;

  Tiling(const AttentionInputs<float>& in, int tile_rows)
      : instance_count(int(in.batch * in.sites)),
        node_count(int(in.nodes)),
        site_count(int(in.sites)),
        row_count(instance_count * node_count),
        tile_rows(tile_rows),
        tile_count(int(ceil_divide(row_count, tile_rows))) {}

  // The grid fits on the device at once, so a block loads the weights once for all of its tiles.
  dim3 get_grid(int64_t channel_count, int resident_blocks, const Context& context) const {
    const int64_t group_count = get_group_count(channel_count);
    const int64_t capacity =
        larger<int64_t>(resident_blocks * multiprocessor_count(context) / group_count, 1);
    return dim3(smaller(ceil_divide(tile_count, kTileWarps), capacity), group_count);
  }

  // Calls visit(tile) for this warp's tiles. An incomplete last pass is spread over the blocks.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
    for (int tile = warp_id() * gridDim.x + blockIdx.x; tile < tile_count; tile += kTileWarps * gridDim.x) {
      visit(tile);
    }
  }

  __device__ __forceinline__ int get_first_row(int instance) const {
    return instance + unsigned(instance) / unsigned(site_count) * (node_count - 1) * site_count;
  }
};

// A lane's two rows of a tile. Rows past the end of the tile are inactive copies of the first row of all.
//
// The two kinds below also iterate over edges: call advance_to(step) for steps 0, 1, 2 and so on. It returns
// the rows at the other ends of that step's edges. Where there is no such edge, the row is inactive.
struct TileRows {
  RowPair rows;
  int nodes[2], instances[2];

  __device__ __forceinline__ TileRows(const Tiling& tiling, int tile, bool is_node_major) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int tile_row = get_row_group() + 8 * half;
      rows.is_active[half] = tile_row < smaller(tiling.tile_rows, tiling.row_count - tile * tiling.tile_rows);
      const unsigned position = rows.is_active[half] ? tile * tiling.tile_rows + tile_row : 0;
      const unsigned minor_count = is_node_major ? tiling.instance_count : tiling.node_count;
      const int major = position / minor_count, minor = position % minor_count;
      nodes[half] = is_node_major ? major : minor;
      instances[half] = is_node_major ? minor : major;
    }
  }
};

// Rows are ordered by node, so that those of a tile have equal degrees.
class MeshTile : public TileRows {
 public:
  static constexpr bool kIsWindow = false;

  int step_count;

  __device__ __forceinline__ MeshTile(const AttentionInputs<float>& in, const Tiling& tiling, int tile)
      : TileRows(tiling, tile, true), neighbors_(in.neighbours), node_count_(tiling.node_count) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows.indices[half] = instances[half] * node_count_ + nodes[half];
      const Span entries = entries_of(in, nodes[half]);
      first_entries_[half] = int(entries.begin);
      degrees_[half] = rows.is_active[half] ? int(entries.end - entries.begin) : 0;
    }
    prefetch_nodes(0);
    step_count = warp_max(larger(degrees_[0], degrees_[1]));
  }

  __device__ __forceinline__ RowPair advance_to(int step) {
    RowPair far_rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      far_rows.is_active[half] = uint64_t(next_nodes_[half]) < node_count_;
      far_rows.indices[half] = far_rows.is_active[half]
                                   ? instances[half] * node_count_ + unsigned(next_nodes_[half])
                                   : rows.indices[half];
    }
    prefetch_nodes(step + 1);
    return far_rows;
  }

  __device__ __forceinline__ bool has_single_edge_row() const { return degrees_[0] == 1 || degrees_[1] == 1; }

  // The index of a row's edge in the neighbor list.
  __device__ __forceinline__ unsigned get_entry(int half, int step) const {
    return first_entries_[half] + step;
  }

 private:
  __device__ __forceinline__ void prefetch_nodes(int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      next_nodes_[half] = step < degrees_[half] ? neighbors_[get_entry(half, step)] : -1;
    }
  }

  const int64_t* neighbors_;
  unsigned node_count_;
  int first_entries_[2], degrees_[2];
  int64_t next_nodes_[2];
};

// Rows are ordered by instance, so that those of a tile share their neighbors. Step s leads from node i to
// node (i + s) % node_count, which permutes an instance's rows.
class WindowTile : public TileRows {
 public:
  static constexpr bool kIsWindow = true;

  int step_count;

  __device__ __forceinline__ WindowTile(const AttentionInputs<float>&, const Tiling& tiling, int tile)
      : TileRows(tiling, tile, false), step_count(tiling.node_count), site_count_(tiling.site_count) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows.indices[half] = tiling.get_first_row(instances[half]) + nodes[half] * site_count_;
    }
  }

  __device__ __forceinline__ RowPair advance_to(int step) const {
    RowPair far_rows = rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) far_rows.indices[half] += get_node_offset(half, step) * site_count_;
    return far_rows;
  }

  __device__ __forceinline__ unsigned get_entry(int half, int step) const {
    return nodes[half] * step_count + step;
  }

  __device__ __forceinline__ bool has_single_edge_row() const { return step_count == 1; }

  // The node at the other end of a row's edge, minus the row's own node.
  __device__ __forceinline__ int get_node_offset(int half, int step) const {
    return nodes[half] + step < step_count ? step : step - step_count;
  }

 private:
  int site_count_;
};

template <class TileKind, int kGroupWidth>
struct KernelShape {
  using Tile = TileKind;
  static constexpr int kChannels = kGroupWidth;
};

// Calls body(KernelShape) with the shape that suits `in`.
template <class Body>
void dispatch_shape(const AttentionInputs<float>& in, Body body) {
  const bool is_narrow = in.channels <= kNarrowGroup;
  if (in.offsets)
    return is_narrow ? body(KernelShape<MeshTile, kNarrowGroup>{})
                     : body(KernelShape<MeshTile, kWideGroup>{});
  is_narrow ? body(KernelShape<WindowTile, kNarrowGroup>{}) : body(KernelShape<WindowTile, kWideGroup>{});
}

}  // namespace meshattn::cuda
