// Sorts every cloud's usable points by their slot in a HashGrid. Atomics decide the order of the slots and
// the order within each, so a result must not depend on either.
#pragma once

#include "ball_query/hash_grid.h"
#include "core/arena.h"
#include "core/warp.cuh"

namespace meshattn::cuda {

// Positions in one sorted cloud.
struct Span {
  int32_t start = 0, size = 0;
};

template <class T>
struct SlotTables {
  HashGrid<T> grid;
  const T* points;         // (batch, size, dimensions)
  const int64_t* lengths;  // (batch) or null
  int64_t batch, size, dimensions;
  int32_t* cloud_sizes = nullptr;  // (batch)
  int32_t* slot_sizes = nullptr;   // (batch, slots)
  int32_t* slot_starts = nullptr;  // (batch, slots)
  int32_t* ranks = nullptr;        // (batch, size): a point's place in its slot, or -1 if it is left out

  void allocate(Arena& arena) {
    cloud_sizes = arena.take<int32_t>(batch), slot_sizes = arena.take<int32_t>(batch * grid.slots);
    slot_starts = arena.take<int32_t>(batch * grid.slots), ranks = arena.take<int32_t>(batch * size);
  }

  __device__ int64_t slot_of_row(int64_t row) const {
    return row / size * grid.slots + grid.slot_of_point(points + row * dimensions, 1, dimensions);
  }

  // Each lane looks up one cell of a searchable box. Those left over get nothing.
  __device__ __forceinline__ Span span_of_lane(int64_t cloud, const CellBox& box) const {
    if (lane_id() >= box.cells()) return {};
    const uint32_t cell = lane_id(), layer = cell / box.sides[0];
    const int64_t slot = cloud * grid.slots + grid.slot_of_cell(box.corner[0] + cell % box.sides[0],
                                                                box.corner[1] + layer % box.sides[1],
                                                                box.corner[2] + layer / box.sides[1]);
    return {slot_starts[slot], slot_sizes[slot]};
  }
};

// The whole warp calls visit(begin, end) for each lane's span that is not empty.
template <class Visit>
__device__ __forceinline__ void for_each_span(Span own, const Visit& visit) {
  for (unsigned lanes = __ballot_sync(kAllLanes, own.size > 0); lanes; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
    const int32_t begin = __shfl_sync(kAllLanes, own.start, lane);
    visit(begin, begin + __shfl_sync(kAllLanes, own.size, lane));
  }
}

namespace {

template <class T>
__global__ void count_points(SlotTables<T> tables) {
  const int64_t row = global_thread_id(), cloud = row / tables.size;
  if (cloud >= tables.batch) return;
  const bool is_usable = row % tables.size < length_of(tables.lengths, cloud, tables.size) &&
                         is_finite_point(tables.points + row * tables.dimensions, tables.dimensions);
  tables.ranks[row] = is_usable ? atomicAdd(tables.slot_sizes + tables.slot_of_row(row), 1) : -1;
}

// Slots may lie in any order, so each warp just claims room for its own, and no global prefix sum is needed.
template <class T>
__global__ void place_slots(SlotTables<T> tables) {
  const int64_t slot = global_thread_id(), cloud = slot / tables.grid.slots;
  if (cloud >= tables.batch) return;  // whole warps, since a table is a multiple of the warp size
  const int32_t size = tables.slot_sizes[slot], end = running_sum(size);
  int32_t claimed = 0;
  if (lane_id() == kWarpSize - 1 && end > 0) claimed = atomicAdd(tables.cloud_sizes + cloud, end);
  tables.slot_starts[slot] = __shfl_sync(kAllLanes, claimed, kWarpSize - 1) + end - size;
}

template <class T, class Sorted>
__global__ void place_points(SlotTables<T> tables, Sorted sorted) {
  const int64_t row = global_thread_id(), cloud = row / tables.size;
  if (cloud >= tables.batch || tables.ranks[row] < 0) return;
  sorted.place(tables, cloud, row, tables.slot_starts[tables.slot_of_row(row)] + tables.ranks[row]);
}

// Fills the tables, and calls sorted.place(tables, cloud, row in the batch, position) for each usable point.
template <class T, class Sorted>
void sort_into_slots(const SlotTables<T>& tables, const Sorted& sorted, const Context& context) {
  const int64_t rows = tables.batch * tables.size, slots = tables.batch * tables.grid.slots;
  fill_bytes(tables.cloud_sizes, 0, (tables.slot_starts - tables.cloud_sizes) * sizeof(int32_t), context);
  launch(count_points<T>, thread_per_item(rows), context, tables);
  launch(place_slots<T>, thread_per_item(slots), context, tables);
  launch(place_points<T, Sorted>, thread_per_item(rows), context, tables, sorted);
}

}  // namespace
}  // namespace meshattn::cuda
