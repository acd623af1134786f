// Nearest neighbours in a BoxTree, for one of the selections of cloud/selection.h.
#pragma once

#include "cloud/box_tree.h"
#include "cloud/selection.h"

namespace meshattn::MESHATTN_TARGET {

template <class T, int fixed_dimensions>
class TreeSearch {
 public:
  explicit TreeSearch(const BoxTree<T, fixed_dimensions>& boxes) : boxes_(boxes) {}

  template <class Selection>
  MESHATTN_INLINE void offer_bucket(int64_t number, const Centre<T, fixed_dimensions>& centre,
                                    Selection& selection) const {
    alignas(64) T distances[kBucketSize];
    boxes_.bucket_distances(boxes_.bucket(number), centre, distances);
    selection.offer(distances, boxes_.index_bits(boxes_.bucket(number)));
  }

  // Visits boxes nearest first, until the next lies beyond the selection's bound. Returns the work that took,
  // in buckets.
  template <class Selection>
  int64_t search(const T* query, Selection& selection) const {
    if (!is_finite_point(query, boxes_.dimensions())) return 0;
    return descend(boxes_.top(), 0, int(boxes_.entries(boxes_.top())), query, selection);
  }

  // Whether a few of the queries, on average, take less work than testing `points` points.
  template <class Selection>
  bool beats(double points, const T* queries, int64_t query_count, Selection& selection) const {
    constexpr int kTrials = 8;
    double allowed = kTrials * points / kBucketSize;
    for (int trial = 0; trial < kTrials && allowed > 0; ++trial) {
      selection.start();
      allowed -=
          search(queries + (2 * trial + 1) * query_count / (2 * kTrials) * boxes_.dimensions(), selection);
    }
    return allowed > 0;
  }

 private:
  using Key = BitsOf<T>;

  // Searches `count` entries of a level, from `first`.
  template <class Selection>
  int64_t descend(int level, int64_t first, int count, const T* query, Selection& selection) const {
    // A key is a box's squared gap with its place in the low bits, so that one minimum finds both.
    constexpr Key kPlaceBits = kTopNodes * kFanOut - 1;
    const Vector<Key> none = splat(bit_cast<Key>(kInfinity<T>));
    const Centre<T, fixed_dimensions> centre(query, 1);
    Key keys[kTopNodes * kFanOut];
    Vector<Key> next = none;
    for (int place = 0; place < count; place += kLanes<T>) {
      const T* sides = boxes_.node(level, first / kFanOut + place / kFanOut) + place % kFanOut;
      const auto gaps = bit_cast<Vector<Key>>(boxes_.squared_gaps(sides, centre));
      const Vector<Key> placed = (gaps & ~kPlaceBits) | (Vector<Key>(lane_numbers<T>()) + place);
      store(keys + place, placed);
      next = smaller(next, placed);
    }
    int64_t work = 2 * count / kBucketSize;  // a box has two sides
    for (Key key; (key = smallest_lane(next)) <= (bit_cast<Key>(selection.bound()) | kPlaceBits);) {
      next = none;
      for (int place = 0; place < count; place += kLanes<T>)
        next = smaller(next, load(keys + place) > key ? load(keys + place) : none);
      const int64_t entry = first + (key & kPlaceBits);
      if (level == 0) {
        offer_bucket(entry, centre, selection);
        ++work;
      } else {
        work += descend(level - 1, entry * kFanOut, kFanOut, query, selection);
      }
    }
    return work;
  }

  const BoxTree<T, fixed_dimensions>& boxes_;
};

}  // namespace meshattn::MESHATTN_TARGET
