// For each query, its nearest points in order of squared distance (cloud/points.h), then of index.
//
// A point counts only if that distance is finite, which is never so when the point or the query is not.
#pragma once

#include "core/kernel.h"

namespace meshattn {

template <class T>
struct Knn {
  static constexpr const char* name = "knn";
  static constexpr const char* cpu_variants = "scan buckets";
  static constexpr const char* cuda_variants = "tiles warps buckets";

  const T* points;               // (batch, size, dimensions), with size <= 2^30 and dimensions >= 1
  const T* queries;              // (batch, query_count, dimensions), with query_count <= 2^30
  const int64_t* lengths;        // (batch) or null; clamped to [0, size]
  const int64_t* query_lengths;  // (batch) or null; later queries have no neighbours
  T* squared_distances;          // (batch, query_count, count): ascending, then infinity
  int64_t* indices;              // (batch, query_count, count): -1 beside each infinity
  int64_t batch, size, query_count, dimensions, count;
};

// The gradient of those distances. It repeats bit for bit, and passes over indices outside the cloud.
template <class T>
struct KnnBackward {
  static constexpr const char* name = "knn_backward";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const T* points;          // (batch, size, dimensions), with size >= 1 and dimensions >= 1
  const T* queries;         // (batch, query_count, dimensions), with batch >= 1 and query_count >= 1
  const int64_t* indices;   // (batch, query_count, count), with count >= 1
  const T* distances_grad;  // (batch, query_count, count)
  T* points_grad;           // like points
  T* queries_grad;          // like queries
  int64_t batch, size, query_count, dimensions, count;

  MESHATTN_INLINE bool is_point(int64_t index) const { return uint64_t(index) < uint64_t(size); }

  // What one neighbour adds to the gradient of a query's coordinate, and takes from that of its own.
  static MESHATTN_INLINE T pull(T distance_grad, T query, T point) {
    return 2 * distance_grad * (query - point);
  }
};

}  // namespace meshattn
