// The `buckets` variant on CUDA: a bounding volume hierarchy over a spatially sorted cloud. A box of level 0
// encloses 32 consecutive points, and a box of any other level 32 consecutive boxes. A warp per query
// traverses it with a child in each lane, nearest child first.
#pragma once

#include "cloud/spatial_sort.cuh"
#include "knn/neighbor_list.cuh"

namespace meshattn::cuda {
namespace {

constexpr int kHierarchyThreads = 128;
constexpr int kFanOutBits = 5;
constexpr int kMaxLevelCount = 5;  // enough for 2^30 points
constexpr int kPointLevel = -1;

// The number of boxes in a level of a cloud with `size` points.
MESHATTN_INLINE int32_t count_boxes(int32_t size, int level) {
  return ((size - 1) >> kFanOutBits * (level + 1)) + 1;
}

struct Hierarchy {
  SpatialOrder sorted;
  BoundingBox* levels[kMaxLevelCount];  // each (batch, count_boxes(capacity, level))
  int level_count;                      // the last level has at most 32 boxes

  static Hierarchy allocate(Arena& arena, int64_t batch, int32_t capacity) {
    Hierarchy hierarchy{SpatialOrder::allocate(arena, batch, capacity), {}, 0};
    for (int& level = hierarchy.level_count; count_boxes(capacity, level - 1) > kWarpSize; ++level)
      hierarchy.levels[level] = arena.take<BoundingBox>(batch * count_boxes(capacity, level));
    return hierarchy;
  }
};

// A warp per box. `children` is null for level 0.
__global__ void __launch_bounds__(kHierarchyThreads)
    build_level(SpatialOrder sorted, const BoundingBox* children, BoundingBox* boxes, int level) {
  const int32_t capacity = int32_t(sorted.capacity), box_count = count_boxes(capacity, level);
  const int64_t row = global_thread_id() / kWarpSize, cloud = row / box_count;
  if (cloud >= sorted.batch) return;
  const int32_t child = int32_t(row % box_count) * kWarpSize + lane_id();
  BoundingBox box = BoundingBox::make_empty();
  if (child < count_boxes(sorted.sizes[cloud], level - 1)) {
    const int64_t child_row = cloud * count_boxes(capacity, level - 1) + child;
    box = children ? children[child_row] : BoundingBox{sorted.points[child_row], sorted.points[child_row]};
  }
  box = box.reduce_over_warp();
  if (lane_id() == 0) boxes[row] = box;
}

struct Traversal {
  int64_t cloud;
  int32_t size;
  IndexedPoint query;

  // Offers the list every point below `parent`, whose children are in `level`, that it might admit.
  template <int level>
  __device__ __forceinline__ void visit(const Hierarchy& hierarchy, int32_t parent,
                                        NeighborList<float, false>& list) const {
    const int32_t child = parent * kWarpSize + lane_id();
    const bool is_valid = child < count_boxes(size, level);
    const int64_t row = cloud * count_boxes(int32_t(hierarchy.sorted.capacity), level) + child;
    if constexpr (level == kPointLevel) {
      const IndexedPoint point = is_valid ? hierarchy.sorted.points[row] : query;
      list.offer({point.compute_squared_distance(query), point.index}, is_valid);
    } else {
      // No point of the child precedes this. The index prunes duplicates. Unused levels have one child.
      Neighbor<float> bound = {is_valid ? 0.0f : INFINITY, 0};
      if (is_valid && level < hierarchy.level_count) {
        const BoundingBox box = hierarchy.levels[level][row];
        bound = {box.compute_squared_distance(query), box.low.index};
      }
      while (true) {
        const int32_t distance_bits = list.admits(bound) ? bit_cast<int32_t>(bound.distance) : INT32_MAX;
        const int32_t nearest_bits = warp_min(distance_bits);
        if (nearest_bits == INT32_MAX) return;
        const int lane = __ffs(__ballot_sync(kAllLanes, distance_bits == nearest_bits)) - 1;
        if (lane_id() == lane) bound.distance = INFINITY;
        visit<level - 1>(hierarchy, parent * kWarpSize + lane, list);
      }
    }
  }
};

__global__ void __launch_bounds__(kHierarchyThreads) search_hierarchy(Knn<float> args, Hierarchy hierarchy) {
  const int64_t row = global_thread_id() / kWarpSize, cloud = row / args.query_count;
  if (cloud >= args.batch) return;
  const Traversal traversal{cloud, hierarchy.sorted.sizes[cloud],
                            IndexedPoint::load(args.queries + row * args.dimensions, args.dimensions, 0)};
  write_neighbors<false>(args, row, [&](NeighborList<float, false>& list) {
    if (traversal.query.is_finite()) traversal.visit<kMaxLevelCount - 1>(hierarchy, 0, list);
  });
}

// Requires can_sort_spatially(args).
void search_with_hierarchy(const Knn<float>& args, const Context& context) {
  const auto make_shape = [&](int64_t warps_per_cloud) {
    return LaunchShape{dim3(ceil_divide(args.batch * warps_per_cloud * kWarpSize, kHierarchyThreads)),
                       kHierarchyThreads};
  };
  const int32_t size = int32_t(args.size);
  const Hierarchy hierarchy =
      in_scratch(context, [&](Arena& arena) { return Hierarchy::allocate(arena, args.batch, size); });
  sort_spatially(args.points, args.lengths, args.dimensions, hierarchy.sorted, context);
  for (int level = 0; level < hierarchy.level_count; ++level) {
    launch(build_level, make_shape(count_boxes(size, level)), context, hierarchy.sorted,
           level > 0 ? hierarchy.levels[level - 1] : nullptr, hierarchy.levels[level], level);
  }
  launch(search_hierarchy, make_shape(args.query_count), context, args, hierarchy);
}

}  // namespace
}  // namespace meshattn::cuda
