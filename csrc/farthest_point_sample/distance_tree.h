// Each point's distance to its nearest sample, and the largest of them in each box of a BoxTree.
// A new sample skips every box that lies farther from it than the largest distance inside.
#pragma once

#include "cloud/box_tree.h"

namespace meshattn::MESHATTN_TARGET {

template <class T, int fixed_dimensions>
class DistanceTree {
 public:
  // Distances are kept as their bits, since integer minima are quicker. Negative means sampled or absent.
  using Key = BitsOf<T>;
  static constexpr Key kAbsent = -1;

  DistanceTree(Arena& arena, int64_t size, int64_t dimensions) : boxes_(arena, size, dimensions) {}

  // Holds every finite point but `start`, at an infinite distance.
  void build(const T* points, int32_t length, bool compact, int64_t start) {
    boxes_.build(points, length, compact, start);
    const Keys infinite = splat(bit_cast<Key>(kInfinity<T>)), absent = splat(kAbsent);
    for (int64_t number = 0; number < boxes_.entries(0); ++number) {
      T* const bucket = boxes_.bucket(number);
      for (int offset = 0; offset < kBucketSize; offset += kLanes<T>)
        store(&key_at(bucket + offset), load(bucket + offset) < kInfinity<T> ? infinite : absent);
    }
    for (int level = 0; level <= boxes_.top(); ++level) {
      for (int64_t entry = 0; entry < boxes_.nodes(level) * kFanOut; ++entry)
        node_keys(level, entry / kFanOut)[entry % kFanOut] =
            entry < boxes_.entries(level) ? infinite[0] : kAbsent;
    }
    top_nodes_ = boxes_.nodes(boxes_.top());
  }

  // Lowers the distances for a new sample, and returns the largest that remains.
  Key add_sample(const Centre<T, fixed_dimensions>& sample) {
    Keys largest = splat(kAbsent);
    for (int64_t node = 0; node < top_nodes_; ++node)
      largest = larger(largest, update_node(boxes_.top(), node, sample));
    return largest_lane(largest);
  }

  // Calls visit(slot) for each point at the largest distance, `key`.
  template <class Visit>
  void find(Key key, const Visit& visit) const {
    for (int64_t node = 0; node < top_nodes_; ++node) find_below(boxes_.top(), node, key, visit);
  }

  // A slot is the address of a point's first coordinate. Its other fields follow kBucketSize apart.
  int32_t index_at(const T* slot) const { return int32_t(bit_cast<Key>(slot[dimensions() * kBucketSize])); }
  Key& key_at(T* slot) const { return *reinterpret_cast<Key*>(slot + (dimensions() + 1) * kBucketSize); }

 private:
  using Keys = Vector<Key>;

  int64_t dimensions() const { return boxes_.dimensions(); }

  Key* node_keys(int level, int64_t node) const {
    return reinterpret_cast<Key*>(boxes_.node(level, node) + 2 * dimensions() * kFanOut);
  }

  MESHATTN_INLINE Keys update_bucket(T* points, const Centre<T, fixed_dimensions>& sample) const {
    Key* const keys = &key_at(points);
    Keys largest = splat(kAbsent);
#pragma GCC unroll 8
    for (int offset = 0; offset < kBucketSize; offset += kLanes<T>) {
      const Vector<T> distances = squared_distances(points + offset, kBucketSize, dimensions(), sample);
      const Keys lowered = smaller(bit_cast<Keys>(distances), load(keys + offset));
      store(keys + offset, lowered);
      largest = larger(largest, lowered);
    }
    return largest;
  }

  Keys update_node(int level, int64_t node, const Centre<T, fixed_dimensions>& shared_sample) {
    const Centre<T, fixed_dimensions> sample = shared_sample;  // a copy can stay in registers across stores
    Key* const keys = node_keys(level, node);
    const T* const sides = boxes_.node(level, node);
    // Equality counts, so that the sample's own bucket is always refreshed.
    const uint64_t reached = ~bits_where<T, kFanOut>([&](int offset) {
      return bit_cast<Keys>(boxes_.squared_gaps(sides + offset, sample)) > load(keys + offset);
    });
    if (level == 0) {
      T* const first = boxes_.bucket(node * kFanOut);
      for_each_bit(reached, [&](int child) {
        keys[child] = largest_lane(update_bucket(first + child * boxes_.bucket_elements(), sample));
      });
    } else {
      for_each_bit(reached, [&](int child) {
        keys[child] = largest_lane(update_node(level - 1, node * kFanOut + child, shared_sample));
      });
    }
    Keys largest = load(keys);
    for (int offset = kLanes<T>; offset < kFanOut; offset += kLanes<T>)
      largest = larger(largest, load(keys + offset));
    return largest;
  }

  template <int count>
  static MESHATTN_INLINE uint64_t bits_equal(const Key* keys, Key key) {
    return bits_where<T, count>([&](int offset) { return load(keys + offset) == key; });
  }

  template <class Visit>
  void find_below(int level, int64_t node, Key key, const Visit& visit) const {
    for_each_bit(bits_equal<kFanOut>(node_keys(level, node), key), [&](int child) {
      const int64_t entry = node * kFanOut + child;
      if (level > 0) return find_below(level - 1, entry, key, visit);
      T* const bucket = boxes_.bucket(entry);
      for_each_bit(bits_equal<kBucketSize>(&key_at(bucket), key),
                   [&](int offset) { visit(bucket + offset); });
    });
  }

  BoxTree<T, fixed_dimensions, 1> boxes_;
  int64_t top_nodes_ = 0;
};

}  // namespace meshattn::MESHATTN_TARGET
