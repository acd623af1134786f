// Divides a cloud into small, compact buckets by splitting it along its widest axis, again and again.
// Searches are exact for any division, so the splits only have to be cheap and roughly even.
#pragma once

#include "cloud/columns.h"
#include "core/arena.h"

namespace meshattn::MESHATTN_TARGET {

constexpr int kBucketSize = 64;
constexpr int kSmallestBucket = kBucketSize / 4;

// A column for each coordinate, then one with the bits of each point's index.
template <class T>
struct Columns {
  T* first;
  int64_t stride;

  T* operator[](int64_t column) const { return first + column * stride; }
  Columns from(int32_t point) const { return {first + point, stride}; }
};

template <class T>
class KdSplit {
 public:
  KdSplit(Arena& arena, int64_t size, int64_t dimensions)
      : dimensions_(dimensions),
        columns_(take_columns(arena, size)),
        spare_(take_columns(arena, smaller<int64_t>(size, kLargestPart))),
        goes_left_(arena.take<uint8_t>(columns_.stride / kGroup)),
        part_sizes_(arena.take<int32_t>(size / (kLargestPart / kMostUneven) + 1)) {}

  Columns<T> columns() const { return columns_; }

  // Calls emit(columns, size) for each bucket of the first `size` points, with neighbours close together.
  // Until the first call it may use `borrowed`, twice the size of the columns, since touching fresh memory
  // would take longer than splitting a large cloud.
  template <class Emit>
  void split(int32_t size, T* borrowed, const Emit& emit) const {
    int32_t parts = 0, begin = 0;
    divide(columns_, {borrowed, columns_.stride}, size, kLargestPart, [&](Columns<T> part, int32_t count) {
      for (int64_t column = 0; part.first != columns_.first + begin && column <= dimensions_; ++column)
        memcpy(columns_[column] + begin, part[column], count * sizeof(T));
      part_sizes_[parts++] = count, begin += count;
    });
    begin = 0;
    for (int32_t part = 0; part < parts; begin += part_sizes_[part++])
      divide(columns_.from(begin), spare_, part_sizes_[part], kBucketSize, emit);
  }

 private:
  static constexpr int kProbes = 16, kLargestPart = 16384, kMostUneven = 16;

  Columns<T> take_columns(Arena& arena, int64_t size) const {
    return {arena.take<T>(column_stride(size) * (dimensions_ + 1)), column_stride(size)};
  }

  // Each split copies from one set of columns to the other.
  template <class Emit>
  void divide(Columns<T> source, Columns<T> target, int32_t size, int32_t largest, const Emit& emit) const {
    if (size <= largest) return emit(source, size);
    const int32_t left = partition(source, target, size);
    // Duplicates can defeat the pivot. Moving the cut bounds both the depth and the number of buckets.
    const int32_t least = larger(kSmallestBucket, size / kMostUneven);
    const int32_t cut = left == 0 ? size / 2 : larger(least, smaller(left, size - least));
    divide(target, source, cut, largest, emit);
    divide(target.from(cut), source.from(cut), size - cut, largest, emit);
  }

  struct Plane {
    int64_t axis;
    T position;
  };

  // The median of a few points along their widest axis, which outliers cannot drag away.
  Plane choose_plane(Columns<T> source, int32_t size) const {
    const int32_t step = size / kProbes;
    source = source.from((size - step * (kProbes - 1)) / 2);
    int64_t widest_axis = 0;
    T widest = 0, least = *source.first;
    for (int64_t axis = 0; axis < dimensions_; ++axis) {
      const T* column = source[axis];
      T low = column[0], high = low;
      for (int probe = 1; probe < kProbes; ++probe) {
        low = smaller(low, column[probe * step]);
        high = larger(high, column[probe * step]);
      }
      const bool is_wider = high - low > widest;
      widest_axis = is_wider ? axis : widest_axis;
      least = is_wider ? low : least;
      widest = larger(high - low, widest);
    }

    T probes[kProbes];
    for (int probe = 0; probe < kProbes; ++probe) probes[probe] = source[widest_axis][probe * step];
    // The smallest value with half the probes below it, or failing that the largest value.
    Vector<T> median = splat(kInfinity<T>), largest = splat(least);
    for (int offset = 0; offset < kProbes; offset += kLanes<T>) {
      const Vector<T> values = load(probes + offset);
      Mask<T> below = {};
      for (const T probe : probes) below -= splat(probe) < values;
      median = smaller(median, below >= kProbes / 2 ? values : median);
      largest = larger(largest, values);
    }
    return {widest_axis, smaller(smallest_lane(median), largest_lane(largest))};
  }

  // Copies the points below the plane to the front of `target` and the rest to its back. Returns the former's
  // number.
  int32_t partition(Columns<T> source, Columns<T> target, int32_t size) const {
    const Plane plane = choose_plane(source, size);
    const T* keys = source[plane.axis];
    uint8_t* const goes_left = goes_left_;
    for (int32_t first = 0; first < size; first += 32) {
      const uint64_t bits =
          bits_where<T, 32>([&](int offset) { return load(keys + first + offset) < plane.position; });
      for (int group = 0; group < 32 / kGroup; ++group)
        goes_left[first / kGroup + group] = bits >> group * kGroup;
    }

    // Whole groups are written at both ends of the shrinking gap. Taking the partial group first keeps the
    // gap a multiple of the group, so the two writes never overlap unless they coincide.
    const int32_t groups = size / kGroup, rest = size % kGroup;
    const uint8_t unused = 0xff << rest, partial = (rest ? goes_left[groups] : 0) | unused;
    T* front = target.first;
    for (int64_t column = 0; column <= dimensions_; ++column) {
      const T* values = source[column];
      front = target[column];
      T* back = front + size - kGroup;
      write_partitioned(values + groups * kGroup, partial, front, back);
      front += __builtin_popcount(partial & ~unused);
      back -= kGroup - __builtin_popcount(partial);
      for (int32_t group = 0; group < groups; ++group) {
        const uint8_t bits = goes_left[group];
        write_partitioned(values + group * kGroup, bits, front, back);
        front += __builtin_popcount(bits);
        back -= kGroup - __builtin_popcount(bits);
      }
    }
    return int32_t(front - target[dimensions_]);
  }

  int64_t dimensions_;
  Columns<T> columns_, spare_;
  uint8_t* goes_left_;
  int32_t* part_sizes_;
};

}  // namespace meshattn::MESHATTN_TARGET
