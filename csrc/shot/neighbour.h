// One neighbour, or a SIMD vector of them: V is T or Vector<T>. Lengths are in radii.
#pragma once

#include "cloud/points.h"

namespace meshattn::shot {

// Shorter lengths count as zero, so that rounding decides nothing on flat or symmetric surfaces.
template <class T>
constexpr T kNegligible = T(1e-4);

template <class V>
struct Triple {
  V x, y, z;

  template <class T>
  MESHATTN_INLINE V dot(const Triple<T>& other) const {
    return x * other.x + y * other.y + z * other.z;
  }
  MESHATTN_INLINE Triple times(V factor) const { return {x * factor, y * factor, z * factor}; }
};

template <class V>
struct Neighbour {
  Triple<V> offset, normal;
};

template <class V>
MESHATTN_INLINE V magnitude(V value) {
  return larger(value, -value);
}

template <class V>
MESHATTN_INLINE V square_root(V value) {
  if constexpr (std::is_floating_point_v<V>) {
    return sqrt(value);
  } else {
    V root = {};
    MESHATTN_UNROLL
    for (size_t lane = 0; lane < sizeof value / sizeof value[0]; ++lane) root[lane] = sqrt(value[lane]);
    return root;
  }
}

template <class T, class V>
MESHATTN_INLINE V component(const Triple<V>& offset, const Triple<T>& axis) {
  const V along = offset.dot(axis);
  return magnitude(along) > kNegligible<T> ? along : V{};
}

template <class T>
MESHATTN_INLINE Triple<T> unit_or_zero(const T* coordinates) {
  const Triple<T> normal = {coordinates[0], coordinates[1], coordinates[2]};
  const T length = square_root(normal.dot(normal));
  return length > 0 && length < kInfinity<T> ? normal.times(1 / length) : Triple<T>{};
}

// The squared distances, in the cloud's units, that neighbours lie strictly between.
template <class T>
struct Reach {
  T least, most, radii_per_unit;

  explicit MESHATTN_INLINE Reach(T radius)
      : least(kNegligible<T> * kNegligible<T> * radius * radius),
        most(radius * radius),
        radii_per_unit(1 / radius) {}

  template <class V>
  MESHATTN_INLINE auto contains(V squared_distance) const {
    return (squared_distance > least) & (squared_distance < most);
  }
};

}  // namespace meshattn::shot
