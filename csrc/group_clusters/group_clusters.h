// Greedily merges and splits labeled clusters into groups, and keeps those nearest to the origin.
//
// The largest unmerged cluster of at least half `min_size` is the next seed. A cluster with a point within
// `merge_radius` of the seed joins it if it is smaller than `min_size`, or if it is unmerged, its center is
// within `stack_radius` of the seed's in x and z, and their sizes add up to at most `max_merged_size`.
// A group larger than `split_size` is replaced by vertical columns around its points of least y.
// Groups may overlap. Coordinates are rounded to 1/1024, so that every backend gives the same result.
#pragma once

#include "core/kernel.h"

namespace meshattn {

struct GroupClusters {
  static constexpr const char* name = "group_clusters";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const float* points;  // (batch, size <= 2^15, 3); a point with a coordinate not within (-31, 31) is ignored
  const int64_t* labels;  // (batch, size); a point with a label outside [0, size) is ignored
  bool* members;          // (batch, group_count, size), in no particular order of groups
  float* summaries;       // (batch, group_count, 10): size, center, lower and upper corner; zeros if unused
  int64_t batch, size, group_count;
  int32_t min_size, max_merged_size, split_size, column_count;
  float merge_radius, stack_radius, column_radius;
};

}  // namespace meshattn
