// Marks the point with the lowest index in each occupied voxel, among those within a range of the origin.
#pragma once

#include "core/kernel.h"

namespace meshattn {

struct VoxelFilter {
  static constexpr const char* name = "voxel_filter";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const float* points;  // (batch, size, 3); size is below 2^24
  bool* is_first;       // (batch, size)
  int64_t batch, size;
  float voxel_size, max_range;  // the range spans fewer than 2^12 voxels
};

}  // namespace meshattn
