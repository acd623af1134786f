// Sorts float32 clouds of up to three coordinates along a Hilbert curve, so that consecutive points have a
// small bounding box. The order affects only the speed of the ops that use it, never their results.
#pragma once

#include "cloud/key_sort.cuh"
#include "cloud/points.h"
#include "core/warp.cuh"

namespace meshattn::cuda {

constexpr int kSpatialDimensions = 3;

// Missing coordinates are zero, which leaves every distance unchanged.
struct alignas(16) IndexedPoint {
  float coordinates[kSpatialDimensions];
  int32_t index;

  static __device__ __forceinline__ IndexedPoint load(const float* points, int64_t dimensions,
                                                      int32_t index) {
    const float* point = points + index * dimensions;
    return {{point[0], dimensions > 1 ? point[1] : 0.0f, dimensions > 2 ? point[2] : 0.0f}, index};
  }

  __device__ __forceinline__ bool is_finite() const {
    return is_finite_point(coordinates, kSpatialDimensions);
  }

  MESHATTN_INLINE float compute_squared_distance(const IndexedPoint& other) const {
    return sum_of_squares<kSpatialDimensions>(
        kSpatialDimensions, [&](int64_t axis) { return coordinates[axis] - other.coordinates[axis]; });
  }
};

// The extremes of some points' coordinates and indices.
struct BoundingBox {
  IndexedPoint low, high;

  static __device__ __forceinline__ BoundingBox make_empty() {
    return {{{INFINITY, INFINITY, INFINITY}, INT32_MAX}, {{-INFINITY, -INFINITY, -INFINITY}, -1}};
  }

  __device__ __forceinline__ void include(const BoundingBox& other) {
#pragma unroll
    for (int axis = 0; axis < kSpatialDimensions; ++axis) {
      low.coordinates[axis] = fminf(low.coordinates[axis], other.low.coordinates[axis]);
      high.coordinates[axis] = fmaxf(high.coordinates[axis], other.high.coordinates[axis]);
    }
    low.index = smaller(low.index, other.low.index), high.index = larger(high.index, other.high.index);
  }

  // Every lane gets the union of all lanes' boxes.
  __device__ __forceinline__ BoundingBox reduce_over_warp() const {
    BoundingBox box;
#pragma unroll
    for (int axis = 0; axis < kSpatialDimensions; ++axis) {
      box.low.coordinates[axis] = warp_min(low.coordinates[axis]);
      box.high.coordinates[axis] = warp_max(high.coordinates[axis]);
    }
    box.low.index = warp_min(low.index), box.high.index = warp_max(high.index);
    return box;
  }

  // Never more than the rounded squared distance to a point inside, and infinite for an empty box.
  MESHATTN_INLINE float compute_squared_distance(const IndexedPoint& point) const {
    return sum_of_squares<kSpatialDimensions>(kSpatialDimensions, [&](int64_t axis) {
      const float coordinate = point.coordinates[axis];
      return fmaxf(fminf(coordinate, high.coordinates[axis]), low.coordinates[axis]) - coordinate;
    });
  }
};

// The cube that the curve fills. Points outside it are clamped to its surface.
struct CurveDomain {
  float center[kSpatialDimensions], inverse_side;
};

struct SpatialOrder {
  int64_t batch, capacity;
  int32_t* sizes;        // (batch): how many points are finite and within the cloud's length
  IndexedPoint* points;  // (batch, capacity): those points, in index order within a cell of the curve
  CurveDomain* domains;  // (batch)
  KeyLists key_lists;    // free for other use after the sort

  static SpatialOrder allocate(Arena& arena, int64_t batch, int64_t capacity) {
    return {batch,
            capacity,
            arena.take<int32_t>(batch),
            arena.take<IndexedPoint>(batch * capacity),
            arena.take<CurveDomain>(batch),
            KeyLists::allocate(arena, batch, capacity)};
  }
};

template <class Contract>
bool can_sort_spatially(const Contract& args) {
  return std::is_same_v<decltype(args.points), const float*> && args.dimensions <= kSpatialDimensions &&
         args.size > 0;
}

// `points` is (sorted.batch, sorted.capacity, dimensions), and `lengths` is (sorted.batch) or null.
void sort_spatially(const float* points, const int64_t* lengths, int64_t dimensions,
                    const SpatialOrder& sorted, const Context& context);

}  // namespace meshattn::cuda
