// Each point's nearest in the other cloud: the indices that knn/knn.h gives for one neighbour, both ways.
#pragma once

#include "core/kernel.h"

namespace meshattn {

template <class T>
struct TwoWayNearest {
  static constexpr const char* name = "two_way_nearest";
  static constexpr const char* cpu_variants = "products searches";
  static constexpr const char* cuda_variants = "tensor_cores products searches";

  const T* x;       // (batch, x_count, dimensions), with batch >= 1 and dimensions >= 1
  const T* y;       // (batch, y_count, dimensions), with both counts in [1, 2^30]
  int64_t* x_to_y;  // (batch, x_count): -1 where no distance is finite
  int64_t* y_to_x;  // (batch, y_count)
  int64_t batch, x_count, y_count, dimensions;
};

}  // namespace meshattn
