// The plan and the arithmetic of `products`, on every backend.
//
// A pair's score, |x|^2 + |y|^2 - 2 x.y about a common centre, is its squared distance up to rounding. One
// sweep over all pairs leaves each point its least score in each group of the other cloud. Only the groups
// that rounding cannot rule out are then searched, with the distance of cloud/points.h.
#pragma once

#include "cloud/points.h"
#include "core/arena.h"
#include "two_way_nearest/two_way_nearest.h"

namespace meshattn::screening {

// More groups shorten the search, and each takes one number for every point.
constexpr int kMostGroups = 128;

template <class T>
constexpr T kNotANumber = T(__builtin_nan(""));

// A batch of clouds, cut into panels of `width` points. A group is a run of panels.
template <class T, int width>
struct Side {
  const T* points;
  int64_t* nearest;
  int64_t count, dimensions, panels, panels_per_group, groups, other_groups;
  T* packed;  // (batch, panels, dimensions, width), padded with NaN: centred for the sweep, then as given
  T* norms;   // (batch, panels * width): squared, about the centre
  T* least;   // (batch, other_groups, panels * width)

  MESHATTN_INLINE Side(const T* points, int64_t* nearest, int64_t count, int64_t dimensions)
      : points(points),
        nearest(nearest),
        count(count),
        dimensions(dimensions),
        panels(ceil_divide(count, width)),
        panels_per_group(ceil_divide(panels, kMostGroups)),
        groups(ceil_divide(panels, panels_per_group)) {}

  MESHATTN_INLINE void allocate(Arena& arena, int64_t batch, const Side& other) {
    other_groups = other.groups;
    packed = arena.take<T>(batch * panels * width * dimensions);
    norms = arena.take<T>(batch * panels * width);
    least = arena.take<T>(batch * panels * width * other_groups);
  }

  MESHATTN_INLINE int64_t first_panel(int64_t group) const {
    return smaller(group * panels_per_group, panels);
  }

  MESHATTN_INLINE const T* point(int64_t cloud, int64_t index) const {
    return points + (cloud * count + index) * dimensions;
  }

  MESHATTN_INLINE T* panel(int64_t cloud, int64_t number) const {
    return packed + (cloud * panels + number) * dimensions * width;
  }

  MESHATTN_INLINE T* norms_of(int64_t cloud) const { return norms + cloud * panels * width; }

  MESHATTN_INLINE T* least_in(int64_t cloud, int64_t other_group) const {
    return least + (cloud * other_groups + other_group) * panels * width;
  }
};

template <class T, int width>
struct Plan {
  Side<T, width> rows, columns;  // the columns are the larger cloud
  T* centres;                    // (batch, dimensions)

  inline __attribute__((always_inline)) Plan(const TwoWayNearest<T>& args, Arena& arena)
      : rows(args.x, args.x_to_y, args.x_count, args.dimensions),
        columns(args.y, args.y_to_x, args.y_count, args.dimensions) {
    if (rows.count > columns.count) {
      const Side<T, width> longer = rows;
      rows = columns, columns = longer;
    }
    rows.allocate(arena, args.batch, columns);
    columns.allocate(arena, args.batch, rows);
    centres = arena.take<T>(args.batch * args.dimensions);
  }
};

// The median of a few finite coordinates on one axis of (count, dimensions) points, which is robust to
// outliers. Only speed depends on it.
template <class T>
MESHATTN_INLINE T estimate_center(const T* points, int64_t count, int64_t dimensions, int64_t axis) {
  constexpr int kSamples = 16;
  T samples[kSamples], median = 0;
  int finite = 0;
  MESHATTN_UNROLL
  for (int sample = 0; sample < kSamples; ++sample) {
    const T* coordinate = points + sample * count / kSamples * dimensions + axis;
    samples[sample] = is_finite_point(coordinate, 1) ? *coordinate : kInfinity<T>;
    finite += samples[sample] < kInfinity<T>;
  }
  MESHATTN_UNROLL
  for (int sample = 0; sample < kSamples; ++sample) {
    int below = 0, up_to = 0;
    MESHATTN_UNROLL
    for (int other = 0; other < kSamples; ++other)
      below += samples[other] < samples[sample], up_to += samples[other] <= samples[sample];
    if (finite > 0 && below <= finite / 2 && finite / 2 < up_to) median = samples[sample];
  }
  return median;
}

// NaN or infinity if either point is not finite. Minima pass over NaN by taking the score as first operand.
template <class V>
MESHATTN_INLINE V score(V row_norm, V column_norm, V product) {
  return multiply_add(product, V{} - 2, row_norm + column_norm);
}

// The highest score that a query's nearest point can have, given its least one. NaN if it can have none.
//
// With D dimensions, machine epsilon e, centred norms n and m, and true squared distance d, to first order:
// centring moves a distance by 2 e (n + m) at most, and a score's sums, in any order, by (D + 2) e (n + m).
// Since m <= 2 n + 2 d, that is (D + 4) e (3 n + 2 d) in all, and the rounded distance r is within
// (D + 2) e d / 2 of d. So |score - r| <= rate (n + r), with a quarter of `rate` to spare for higher orders.
template <class T>
MESHATTN_INLINE T score_limit(T least, T norm, const T* query, int64_t dimensions) {
  constexpr bool kNarrow = sizeof(T) == sizeof(float);
  constexpr T kEpsilon = kNarrow ? FLT_EPSILON : DBL_EPSILON, kSmallestNormal = kNarrow ? FLT_MIN : DBL_MIN;
  // While the norm and the least score are below this, a point whose score overflows is too far to matter.
  constexpr T kSafe = kLargestFinite<T> / 64;
  const T rate = 4 * kEpsilon * T(dimensions + 8);
  if (!(norm < kSafe && least < kSafe && rate < T(0.125)))
    return is_finite_point(query, dimensions) ? kInfinity<T> : kNotANumber<T>;
  const T slack = rate * (norm + 2 * kSmallestNormal / kEpsilon);  // the second term covers underflow
  return (least + slack) * (1 + 3 * rate) + slack;
}

}  // namespace meshattn::screening
