// For each query, the lowest indices of the points inside a ball around it.
//
// A point is inside if its squared distance (cloud/points.h) is strictly below radius * radius, with the
// radius and its square each rounded to T. That is never so when the point or the query is not finite.
#pragma once

#include "core/kernel.h"

namespace meshattn {

template <class T>
struct BallQuery {
  static constexpr const char* name = "ball_query";
  static constexpr const char* cpu_variants = "scan grid buckets";
  static constexpr const char* cuda_variants = "scan grid";

  const T* points;               // (batch, size, dimensions), with size <= 2^30 and dimensions >= 1
  const T* queries;              // (batch, query_count, dimensions), with query_count <= 2^30
  const int64_t* lengths;        // (batch) or null; clamped to [0, size]
  const int64_t* query_lengths;  // (batch) or null; later queries have no neighbours
  int64_t* indices;              // (batch, query_count, count): ascending, then -1
  int64_t batch, size, query_count, dimensions, count;
  T radius;
};

}  // namespace meshattn
