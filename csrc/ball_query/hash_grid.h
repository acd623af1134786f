// An unbounded grid over the first three coordinates, with its cells hashed into a table of slots.
// It has no bounding box, so outliers and far origins do not coarsen it. Shared by the CPU and CUDA kernels.
#pragma once

#include "ball_query/ball_query.h"
#include "cloud/points.h"

namespace meshattn {

// The most cells that a query looks at. Cells are as wide as the ball, so eight is usual; more are needed
// only when the radius nears the spacing of floats. A query that needs even more scans the cloud.
constexpr int kMostCells = 32;

// Cells within one aligned cube of this side share a hash and differ in the slot's low bits, so a box of
// cells no wider than this never meets the same slot twice.
constexpr int kTileSide = 4;

struct CellBox {
  uint32_t corner[3], sides[3];

  MESHATTN_INLINE int cells() const { return int(sides[0] * sides[1] * sides[2]); }
  MESHATTN_INLINE bool is_searchable() const {
    return larger(larger(sides[0], sides[1]), sides[2]) <= kTileSide && cells() <= kMostCells;
  }
};

template <class T>
struct HashGrid {
  T reach;  // no neighbour is farther than this along any axis, whatever the rounding
  T cells_per_unit;
  uint32_t slots;  // a power of two

  static MESHATTN_INLINE HashGrid around(const BallQuery<T>& args) {
    // The floor keeps the inverse finite, and the cap keeps it from multiplying infinity by zero.
    const T reach = larger(T(sqrt(double(args.radius * args.radius)) * 1.000001), T(1e-30));
    uint32_t slots = kTileSide * kTileSide * kTileSide;
    while (slots < args.size / 4) slots *= 2;
    return {reach, T(0.5) / smaller(reach, T(1e30)), slots};
  }

  // Never decreases as the coordinate grows, and never saturates: where floats lie more than a cell apart,
  // it counts floats instead of cells.
  MESHATTN_INLINE BitsOf<T> cell(T coordinate) const {
    constexpr T kUnitSpacing = sizeof(T) == 4 ? 0x1p23 : 0x1p52;
    const T scaled = rounded_product(coordinate, cells_per_unit);
    const BitsOf<T> magnitude =
        bit_cast<BitsOf<T>>(T(fabs(scaled)) + kUnitSpacing) - bit_cast<BitsOf<T>>(kUnitSpacing);
    return bit_cast<BitsOf<T>>(scaled) < 0 ? -magnitude : magnitude;
  }

  MESHATTN_INLINE uint32_t slot_of_cell(uint32_t x, uint32_t y, uint32_t z) const {
    uint32_t hash = x / kTileSide * 0x9e3779b1u + y / kTileSide * 0x85ebca77u + z / kTileSide * 0xc2b2ae3du;
    hash = (hash ^ hash >> 15) * 0x2c1b3c6du;
    hash ^= hash >> 16;
    return (((hash * kTileSide + z % kTileSide) * kTileSide + y % kTileSide) * kTileSide + x % kTileSide) &
           (slots - 1);
  }

  // The point's coordinates lie `stride` apart.
  MESHATTN_INLINE uint32_t slot_of_point(const T* point, int64_t stride, int64_t dimensions) const {
    return slot_of_cell(uint32_t(cell(point[0])), dimensions > 1 ? uint32_t(cell(point[stride])) : 0,
                        dimensions > 2 ? uint32_t(cell(point[2 * stride])) : 0);
  }

  // The cells that can hold neighbours of a finite query.
  MESHATTN_INLINE CellBox box_around(const T* query, int64_t dimensions) const {
    CellBox box = {{0, 0, 0}, {1, 1, 1}};
    for (int axis = 0; axis < 3; ++axis) {
      if (axis >= dimensions) continue;
      const uint64_t low = uint64_t(cell(query[axis] - reach)), high = uint64_t(cell(query[axis] + reach));
      box.corner[axis] = uint32_t(low);
      box.sides[axis] = uint32_t(smaller<uint64_t>(high - low, kTileSide)) + 1;
    }
    return box;
  }

 private:
  // nvcc could otherwise fuse the product into the next sum in one kernel and not in another.
  static MESHATTN_INLINE T rounded_product(T a, T b) {
#ifdef __CUDA_ARCH__
    return fused(a, b, T(0));
#else
    return a * b;
#endif
  }
};

}  // namespace meshattn
