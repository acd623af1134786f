// The arithmetic that the point cloud ops share on every backend, which is why their indices agree.
#pragma once

#include <type_traits>

#include "core/numerics.h"

namespace meshattn {

// As a template argument: the number of coordinates is known only at run time.
constexpr int kAnyDimensions = 0;

// A signed integer as wide as T. Non-negative floats order like these bits.
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

// For each item, the sum of difference(axis, item)^2. Every step is monotonic, so smaller differences never
// give a larger result: bounds computed with it hold for the rounded distances, not only for the true ones.
template <int fixed_dimensions, class V, int items, class Difference>
MESHATTN_INLINE void sums_of_squares(V (&sums)[items], int64_t dimensions, Difference difference) {
  MESHATTN_UNROLL
  for (int item = 0; item < items; ++item) {
    const V along = difference(0, item);
    sums[item] = along * along;
  }
  for (int64_t axis = 1; axis < (fixed_dimensions ? fixed_dimensions : dimensions); ++axis) {
    MESHATTN_UNROLL
    for (int item = 0; item < items; ++item) {
      const V along = difference(axis, item);
      sums[item] = fused(along, along, sums[item]);
    }
  }
}

template <int fixed_dimensions, class Difference>
MESHATTN_INLINE auto sum_of_squares(int64_t dimensions, Difference difference) {
  decltype(difference(0)) sum[1];
  sums_of_squares<fixed_dimensions>(sum, dimensions, [&](int64_t axis, int) { return difference(axis); });
  return sum[0];
}

template <class T>
MESHATTN_INLINE bool is_finite_point(const T* point, int64_t dimensions, int64_t stride = 1) {
  T zero = 0;
  for (int64_t axis = 0; axis < dimensions; ++axis) zero += point[axis * stride] - point[axis * stride];
  return zero == 0;
}

// How many of a cloud's `size` rows are in use. `lengths` may be null, and may hold anything.
MESHATTN_INLINE int32_t length_of(const int64_t* lengths, int64_t cloud, int64_t size) {
  return int32_t(lengths ? larger<int64_t>(smaller(lengths[cloud], size), 0) : size);
}

}  // namespace meshattn
