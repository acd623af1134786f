#pragma once

#include "cloud/points.h"
#include "core/launch.cuh"

namespace meshattn::cuda {

// One point, in registers if the number of coordinates is fixed.
template <class T, int fixed_dimensions>
class HeldPoint {
 public:
  explicit __device__ HeldPoint(const T* point) : point_(point) {
    for (int axis = 0; axis < fixed_dimensions; ++axis) held_[axis] = point[axis];
  }

  __device__ T operator[](int64_t axis) const { return fixed_dimensions ? held_[axis] : point_[axis]; }

 private:
  const T* point_;
  T held_[fixed_dimensions + 1];
};

}  // namespace meshattn::cuda
