// A cloud's finite points, in buckets under a wide tree of bounding boxes.
#pragma once

#include "cloud/kd_split.h"

namespace meshattn::MESHATTN_TARGET {

constexpr int kFanOut = 64;
constexpr int kTopNodes = 2;  // visiting these few directly is quicker than another level

// A bucket has a row for each coordinate and one of indices; unused places hold NaN. A node has rows of its
// children's low and high sides for each axis. Both end in `spare_rows` rows for the tree's user.
template <class T, int fixed_dimensions, int spare_rows = 0>
class BoxTree {
 public:
  BoxTree(Arena& arena, int64_t size, int64_t dimensions)
      : dimensions_(dimensions), split_(arena, size, dimensions) {
    int64_t entries = size / kSmallestBucket + 1;
    buckets_ = arena.take<T>(entries * bucket_elements());
    for (T*& level : levels_) {
      entries = ceil_divide(entries, kFanOut);
      level = arena.take<T>(entries * node_elements());
    }
  }

  // Without `compact` the points stay in their order, which costs nothing but leaves the boxes wide.
  void build(const T* points, int32_t length, bool compact, int64_t left_out = -1) {
    const int32_t size = load_columns(points, length, left_out);
    entries_[0] = 0;
    if (compact && size > 0) {
      split_.split(size, buckets_, [&](Columns<T> columns, int32_t count) { add_bucket(columns, count); });
    } else {
      for (int32_t first = 0; first < size; first += kBucketSize)
        add_bucket(split_.columns().from(first), smaller(size - first, kBucketSize));
    }
    for (top_ = 0;; ++top_) {
      for (int64_t unused = entries(top_); unused < nodes(top_) * kFanOut; ++unused) {
        for (int64_t axis = 0; axis < dimensions(); ++axis)
          set_extent(top_, unused, axis, splat(kInfinity<T>), splat(-kInfinity<T>));
      }
      if (nodes(top_) <= kTopNodes) return;
      entries_[top_ + 1] = nodes(top_);
      for (int64_t node = 0; node < nodes(top_); ++node) enclose(top_, node);
    }
  }

  int64_t dimensions() const { return fixed_dimensions ? fixed_dimensions : dimensions_; }

  // The entries of level 0 are the buckets, and those of each other level are the nodes below it.
  int top() const { return top_; }
  int64_t entries(int level) const { return entries_[level]; }
  int64_t nodes(int level) const { return ceil_divide(entries_[level], kFanOut); }

  int64_t bucket_elements() const { return (dimensions() + 1 + spare_rows) * kBucketSize; }
  T* bucket(int64_t number) const { return buckets_ + number * bucket_elements(); }
  T* node(int level, int64_t number) const { return levels_[level] + number * node_elements(); }

  // From `centre` to a vector of a node's boxes: never more than to any point inside, and infinite for
  // unused boxes.
  MESHATTN_INLINE Vector<T> squared_gaps(const T* first_side,
                                         const Centre<T, fixed_dimensions>& centre) const {
    return sum_of_squares<fixed_dimensions>(dimensions(), [&](int64_t axis) {
      const T* low = first_side + 2 * axis * kFanOut;
      return larger(smaller(centre[axis], load(low + kFanOut)), load(low)) - centre[axis];
    });
  }

  const T* index_bits(const T* bucket) const { return bucket + dimensions() * kBucketSize; }

  // Writes the squared distance from `centre` to each place in a bucket.
  MESHATTN_INLINE void bucket_distances(const T* bucket, const Centre<T, fixed_dimensions>& centre,
                                        T* distances) const {
    constexpr int kChains = 4;  // independent sums, which hide the latency of a multiply-add
    for (int offset = 0; offset < kBucketSize; offset += kChains * kLanes<T>) {
      Vector<T> sums[kChains];
      sums_of_squares<fixed_dimensions>(sums, dimensions(), [&](int64_t axis, int chain) {
        return load(bucket + offset + axis * kBucketSize + chain * kLanes<T>) - centre[axis];
      });
      MESHATTN_UNROLL
      for (int chain = 0; chain < kChains; ++chain)
        store(distances + offset + chain * kLanes<T>, sums[chain]);
    }
  }

  // Calls visit(bucket), in the tree's order, for each whose box lies strictly within reach of `point`.
  template <class Visit>
  void for_each_bucket_near(const T* point, T squared_reach, const Visit& visit) const {
    for (int64_t number = 0; number < nodes(top_); ++number)
      descend(top_, number, point, squared_reach, visit);
  }

 private:
  static constexpr int kLevels = 5;  // enough for 2^30 points

  int64_t node_elements() const { return (2 * dimensions() + spare_rows) * kFanOut; }

  template <class Visit>
  void descend(int level, int64_t number, const T* point, T squared_reach, const Visit& visit) const {
    const Centre<T, fixed_dimensions> centre(point, 1);
    const T* sides = node(level, number);
    const uint64_t near = bits_where<T, kFanOut>(
        [&](int offset) { return squared_gaps(sides + offset, centre) < squared_reach; });
    for_each_bit(near, [&](int child) {
      if (level > 0) return descend(level - 1, number * kFanOut + child, point, squared_reach, visit);
      visit(bucket(number * kFanOut + child));
    });
  }

  // Returns how many points it kept. It does not branch on them, since masks of NaN follow no pattern.
  int32_t load_columns(const T* points, int32_t length, int64_t left_out) const {
    const int64_t axes = dimensions(), stride = split_.columns().stride;
    T* const columns = split_.columns().first;
    int32_t kept = 0;
    for (int32_t index = 0; index < length; ++index) {
      const T* point = points + index * axes;
      const bool is_kept = is_finite_point(point, axes) & (index != left_out);
      for (int64_t axis = 0; axis < axes; ++axis) columns[axis * stride + kept] = point[axis];
      columns[axes * stride + kept] = bit_cast<T>(BitsOf<T>(index));
      kept += is_kept;
    }
    return kept;
  }

  void add_bucket(Columns<T> columns, int32_t size) {
    const int64_t number = entries_[0]++;
    T* const points = bucket(number);
    for (int64_t axis = 0; axis <= dimensions(); ++axis) {
      const T* column = columns[axis];
      Vector<T> low = splat(kInfinity<T>), high = -low;
      for (int offset = 0; offset < kBucketSize; offset += kLanes<T>) {
        const Vector<T> values = lane_numbers<T>() < size - offset ? load(column + offset) : splat(T(NAN));
        store(points + axis * kBucketSize + offset, values);
        low = smaller(values, low);
        high = larger(values, high);
      }
      if (axis < dimensions()) set_extent(0, number, axis, low, high);
    }
  }

  void set_extent(int level, int64_t entry, int64_t axis, Vector<T> low, Vector<T> high) {
    T* sides = node(level, entry / kFanOut) + 2 * axis * kFanOut + entry % kFanOut;
    sides[0] = smallest_lane(low);
    sides[kFanOut] = largest_lane(high);
  }

  void enclose(int level, int64_t number) {
    for (int64_t axis = 0; axis < dimensions(); ++axis) {
      const T* sides = node(level, number) + 2 * axis * kFanOut;
      Vector<T> low = splat(kInfinity<T>), high = -low;
      for (int offset = 0; offset < kFanOut; offset += kLanes<T>) {
        low = smaller(low, load(sides + offset));
        high = larger(high, load(sides + kFanOut + offset));
      }
      set_extent(level + 1, number, axis, low, high);
    }
  }

  int64_t dimensions_;
  KdSplit<T> split_;
  int top_ = 0;
  int64_t entries_[kLevels] = {};
  T* buckets_;
  T* levels_[kLevels];
};

}  // namespace meshattn::MESHATTN_TARGET
