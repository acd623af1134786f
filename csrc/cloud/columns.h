// CPU helpers for clouds stored as one array per coordinate.
#pragma once

#include "cloud/points.h"
#include "core/simd.h"

namespace meshattn::MESHATTN_TARGET {

// One point, with each coordinate repeated across a vector.
template <class T, int fixed_dimensions>
struct Centre {
  Vector<T> coordinates[fixed_dimensions];

  Centre(const T* point, int64_t stride) {
    for (int axis = 0; axis < fixed_dimensions; ++axis) coordinates[axis] = splat(point[axis * stride]);
  }
  Vector<T> operator[](int64_t axis) const { return coordinates[axis]; }
};

template <class T>
struct Centre<T, kAnyDimensions> {
  const T* point;
  int64_t stride;

  Centre(const T* point, int64_t stride) : point(point), stride(stride) {}
  Vector<T> operator[](int64_t axis) const { return splat(point[axis * stride]); }
};

// From `centre` to the vector of points whose coordinates start at `first` and lie `stride` apart.
template <class T, int fixed_dimensions>
MESHATTN_INLINE Vector<T> squared_distances(const T* first, int64_t stride, int64_t dimensions,
                                            const Centre<T, fixed_dimensions>& centre) {
  return sum_of_squares<fixed_dimensions>(
      dimensions, [&](int64_t axis) { return load(first + axis * stride) - centre[axis]; });
}

// One bit for each of `count` elements, from test(offset), which gives the mask of one vector.
template <class T, int count, class Test>
MESHATTN_INLINE uint64_t bits_where(Test test) {
  static_assert(count <= 64 && count % kLanes<T> == 0);
  uint64_t bits = 0;
#pragma GCC unroll 8
  for (int offset = 0; offset < count; offset += kLanes<T>)
    bits |= uint64_t(mask_bits(test(offset))) << offset;
  return bits;
}

template <class Visit>
MESHATTN_INLINE void for_each_bit(uint64_t bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

// Selecting elements without branches works on groups of eight, at every vector width.
constexpr int kGroup = 8;

// For each byte: the positions of its set bits, then those of its clear bits.
struct GroupOrders {
  alignas(64) int32_t positions[1 << kGroup][kGroup] = {};

  constexpr GroupOrders() {
    for (int bits = 0; bits < 1 << kGroup; ++bits) {
      int filled = 0;
      for (int wanted = 1; wanted >= 0; --wanted) {
        for (int bit = 0; bit < kGroup; ++bit) {
          if ((bits >> bit & 1) == wanted) positions[bits][filled++] = bit;
        }
      }
    }
  }
};
inline constexpr GroupOrders kGroupOrders;

// Appends first + i for each set bit i, and returns the new end. It writes a whole group.
MESHATTN_INLINE int32_t* append_positions(int32_t* end, uint8_t bits, int32_t first) {
  typedef int32_t Group __attribute__((vector_size(kGroup * sizeof(int32_t))));
  Group positions;
  memcpy(&positions, kGroupOrders.positions[bits], sizeof positions);
  positions += first;
  memcpy(end, &positions, sizeof positions);
  return end + __builtin_popcount(bits);
}

// Writes a group to two places, with the elements whose bit is set ahead of the others.
template <class T>
MESHATTN_INLINE void write_partitioned(const T* group, uint8_t bits, T* first, T* second) {
  const int32_t* order = kGroupOrders.positions[bits];
#ifdef __AVX2__
  if constexpr (sizeof(T) == sizeof(float)) {
    const __m256 values =
        _mm256_permutevar8x32_ps(_mm256_loadu_ps(group), *reinterpret_cast<const __m256i*>(order));
    _mm256_storeu_ps(first, values);
    _mm256_storeu_ps(second, values);
    return;
  }
#endif
  T values[kGroup];
  for (int position = 0; position < kGroup; ++position) values[position] = group[order[position]];
  memcpy(first, values, sizeof values);
  memcpy(second, values, sizeof values);
}

// A distance between columns that leaves room to read past the end, and keeps them in different cache sets.
MESHATTN_INLINE int64_t column_stride(int64_t size) { return round_up(size + 64, 64) + 16; }

}  // namespace meshattn::MESHATTN_TARGET
