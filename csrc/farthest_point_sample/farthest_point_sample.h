// Exact farthest point sampling.
//
// Each sample is the unsampled point with the largest squared distance (cloud/points.h) to its nearest
// earlier sample; ties go to the lowest index. Only finite points within the cloud's length take part. If the
// start is not one of them, the lowest index that is takes its place.
#pragma once

#include "core/kernel.h"

namespace meshattn {

template <class T>
struct FarthestPointSample {
  static constexpr const char* name = "farthest_point_sample";
  static constexpr const char* cpu_variants = "scan buckets";
  static constexpr const char* cuda_variants = "block cooperative block_memory cooperative_memory rounds";

  const T* points;         // (batch, size, dimensions), with size <= 2^30 and dimensions >= 1
  const int64_t* lengths;  // (batch) or null; clamped to [0, size]
  const int64_t* starts;   // (batch), or null to use `start` for every cloud
  int64_t* indices;        // (batch, count): -1 once a cloud has run out of points
  int64_t batch, size, dimensions, count, start;
};

}  // namespace meshattn
