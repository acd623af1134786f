// Ways to keep the `count` first of the points offered, in order of a non-negative rank and then of index.
//
// Each is offered a bucket at a time: its ranks, where NaN and infinity never count, and its indices as the
// bits of a T. No point that ranks above bound() can be kept. finish() pads with infinity and -1.
#pragma once

#include <algorithm>
#include <utility>

#include "cloud/kd_split.h"

namespace meshattn::MESHATTN_TARGET {

template <class T>
MESHATTN_INLINE uint64_t bits_within(const T* ranks, T bound) {
  return bits_where<T, kBucketSize>([&](int offset) { return load(ranks + offset) <= bound; });
}

// For one point, without branches: each lane keeps the best that it has seen.
template <class T>
class alignas(64) BestOfLanes {
 public:
  BestOfLanes() = default;
  BestOfLanes(Arena&, int64_t, int64_t) {}

  void start() { ranks_ = splat(kInfinity<T>), indices_ = splat(BitsOf<T>(-1)); }

  T bound() const { return smaller(smallest_lane(ranks_), kLargestFinite<T>); }

  MESHATTN_INLINE void offer(const T* bucket_ranks, const T* index_bits) {
    MESHATTN_UNROLL
    for (int offset = 0; offset < kBucketSize; offset += kLanes<T>) {
      const Vector<T> ranks = load(bucket_ranks + offset);
      const auto indices = bit_cast<Indices>(load(index_bits + offset));
      const Indices if_tied = ranks == ranks_ ? smaller(indices, indices_) : indices_;
      indices_ = ranks < ranks_ ? indices : if_tied;
      ranks_ = smaller(ranks, ranks_);
    }
  }

  void finish(T* rank, int64_t* index) const {
    *rank = smallest_lane(ranks_);
    *index = smallest_lane(ranks_ == *rank ? indices_ : splat(BitsOf<T>(INT32_MAX)));
  }

 private:
  using Indices = Vector<BitsOf<T>>;

  Vector<T> ranks_;
  Indices indices_;
};

// For a few floats: a sorted list in registers, where an insertion is a minimum and a maximum of each vector.
// Place p is lane p / vectors of vector p % vectors, so that only one vector has to move its lanes.
template <int vectors>
class alignas(64) SortedLanes {
 public:
  static constexpr int kCapacity = vectors * kLanes<double>;

  SortedLanes(Arena&, int64_t count, int64_t) : count_(int(count)) {}

  void start() {
    for (Keys& keys : list_) keys = splat(key_of(kInfinity<float>, -1));
    bound_ = kLargestFinite<float>;
  }

  float bound() const { return bound_; }

  MESHATTN_INLINE void offer(const float* ranks, const float* index_bits) {
    const uint64_t within = bits_within(ranks, bound_);
    if (!within) return;
    Keys list[vectors];
    MESHATTN_UNROLL
    for (int part = 0; part < vectors; ++part) list[part] = list_[part];
    for_each_bit(within, [&](int point) __attribute__((always_inline)) {
      const Keys key = splat(key_of(ranks[point], bit_cast<int32_t>(index_bits[point])));
      const Keys wrapped = moved_up(list[vectors - 1], std::make_index_sequence<kLanes<double> - 1>{});
      MESHATTN_UNROLL
      for (int part = vectors - 1; part >= 0; --part)
        list[part] = smaller(list[part], larger(key, part > 0 ? list[part - 1] : wrapped));
    });
    MESHATTN_UNROLL
    for (int part = 0; part < vectors; ++part) list_[part] = list[part];
    bound_ = smaller(rank_of(bits_at(count_ - 1)), kLargestFinite<float>);
  }

  void finish(float* ranks, int64_t* indices) const {
    for (int place = 0; place < count_; ++place) {
      const uint64_t bits = bits_at(place);
      ranks[place] = rank_of(bits), indices[place] = int32_t(bits);
    }
  }

 private:
  // A rank's bits above an index's. Read as a double, they have a minimum instruction on every target.
  using Keys = Vector<double>;
  // Keeps every key a normal number, which flushing subnormals cannot touch.
  static constexpr uint32_t kBias = 1 << 20;

  static MESHATTN_INLINE double key_of(float rank, int32_t index) {
    return bit_cast<double>(uint64_t(bit_cast<uint32_t>(rank) + kBias) << 32 | uint32_t(index));
  }

  static MESHATTN_INLINE float rank_of(uint64_t bits) {
    return bit_cast<float>(uint32_t(bits >> 32) - kBias);
  }

  MESHATTN_INLINE uint64_t bits_at(unsigned place) const {
    return bit_cast<uint64_t>(double(list_[place % vectors][place / vectors]));
  }

  template <size_t... lanes>
  static MESHATTN_INLINE Keys moved_up(Keys keys, std::index_sequence<lanes...>) {
#ifdef __clang__
    return __builtin_shufflevector(keys, Keys{}, kLanes<double>, lanes...);
#else
    return __builtin_shuffle(keys, Keys{}, Mask<double>{kLanes<double>, lanes...});
#endif
  }

  Keys list_[vectors];
  int count_;
  float bound_;
};

// For any number: points gather unsorted, and are cut back to `count` whenever half as many again have come.
// Spreading them over equal steps of rank almost sorts them, in linear time.
template <class T>
class alignas(64) Pool {
 public:
  // It is offered at most `size` points.
  Pool(Arena& arena, int64_t count, int64_t size) : count_(count) {
    const int64_t room = smaller(count + count / 2, size) + kBucketSize;
    entries_ = arena.take<Entry>(room), spare_ = arena.take<Entry>(room);
    steps_ = arena.take<int32_t>(room), ends_ = arena.take<int32_t>(room),
    inner_ends_ = arena.take<int32_t>(room);
  }

  void start() { held_ = 0, limit_ = count_, last_ = {kLargestFinite<T>, INT32_MAX}; }

  T bound() const { return last_.rank; }

  MESHATTN_INLINE void offer(const T* ranks, const T* index_bits) {
    Entry* end = entries_ + held_;
    const Entry last = last_;
    for_each_bit(bits_within(ranks, last.rank), [&](int point) {
      const Entry entry = {ranks[point], int32_t(bit_cast<BitsOf<T>>(index_bits[point]))};
      *end = entry, end += entry < last;
    });
    held_ = int32_t(end - entries_);
    if (held_ >= limit_) cut();
  }

  // `ranks` may be null.
  void finish(T* ranks, int64_t* indices) {
    const int64_t found = smaller<int64_t>(held_, count_);
    if (held_ > 1) {
      spread_by_rank();
      sort_steps(entries_, ends_, found, [&](Entry* first, int32_t size) { sort_step(first, size); });
    }
    for (int64_t place = 0; place < found; ++place) indices[place] = entries_[place].index;
    for (int64_t place = found; place < count_; ++place) indices[place] = -1;
    for (int64_t place = 0; ranks && place < count_; ++place)
      ranks[place] = place < found ? entries_[place].rank : kInfinity<T>;
  }

 private:
  static constexpr int kCrowded = 16;  // more points in one step than insertion should sort

  struct Entry {
    T rank;
    int32_t index;

    bool operator<(const Entry& other) const {
      return (rank < other.rank) | ((rank == other.rank) & (index < other.index));
    }
  };

  // A counting sort by a non-negative key, into as many steps as there are entries. Writes each step's end.
  template <class KeyOf>
  void spread(const Entry* entries, int32_t size, Entry* target, int32_t* ends, KeyOf key_of) const {
    int32_t* const steps = steps_;
    // Integer extremes vectorise.
    BitsOf<T> low_bits = bit_cast<BitsOf<T>>(kInfinity<T>), high_bits = 0;
    for (int32_t place = 0; place < size; ++place) {
      const auto bits = bit_cast<BitsOf<T>>(key_of(entries[place]));
      low_bits = smaller(bits, low_bits), high_bits = larger(bits, high_bits);
    }
    const T low = bit_cast<T>(low_bits);
    const T steps_per_unit = smaller(T(size) / (bit_cast<T>(high_bits) - low), kLargestFinite<T>);
    for (int32_t place = 0; place < size; ++place)
      steps[place] = smaller(int32_t((key_of(entries[place]) - low) * steps_per_unit), size - 1);
    memset(ends, 0, size * sizeof(int32_t));
    for (int32_t place = 0; place < size; ++place) ++ends[steps[place]];
    for (int32_t step = 0, total = 0; step < size; ++step) {
      const int32_t in_step = ends[step];
      ends[step] = total, total += in_step;
    }
    for (int32_t place = 0; place < size; ++place) target[ends[steps[place]]++] = entries[place];
  }

  void spread_by_rank() {
    spread(entries_, held_, spare_, ends_, [](const Entry& entry) { return entry.rank; });
    std::swap(entries_, spare_);
  }

  // Sorts spread entries, at least as far as the first `wanted`. order_step(first, size) takes crowded steps.
  template <class OrderStep>
  static void sort_steps(Entry* entries, const int32_t* ends, int64_t wanted, const OrderStep& order_step) {
    int32_t end = 0;
    for (; end < wanted; end = *ends++) {
      if (*ends - end > kCrowded) order_step(entries + end, *ends - end);
    }
    for (int32_t next = 1; next < end; ++next) {
      const Entry entry = entries[next];
      int32_t place = next;
      for (; place > 0 && entry < entries[place - 1]; --place) entries[place] = entries[place - 1];
      entries[place] = entry;
    }
  }

  // Duplicate points crowd a step with equal ranks, which spread by their indices instead.
  void sort_step(Entry* first, int32_t size) const {
    const auto compare_all = [](Entry* entries, int32_t count) { std::sort(entries, entries + count); };
    const auto is_tied = [&](const Entry& entry) { return entry.rank == first->rank; };
    if (size <= kCrowded || !std::all_of(first, first + size, is_tied)) return compare_all(first, size);
    spread(first, size, spare_, inner_ends_, [](const Entry& entry) { return T(entry.index); });
    sort_steps(spare_, inner_ends_, size, compare_all);
    memcpy(first, spare_, size * sizeof(Entry));
  }

  __attribute__((noinline)) void cut() {
    spread_by_rank();
    const int32_t* end =
        std::partition_point(ends_, ends_ + held_, [&](int32_t end) { return end < count_; });
    const int32_t begin = end > ends_ ? end[-1] : 0;
    sort_step(entries_ + begin, *end - begin);
    held_ = int32_t(count_), limit_ = count_ + count_ / 2 + 1, last_ = entries_[count_ - 1];
  }

  int64_t count_, limit_;
  int32_t held_;
  Entry last_;  // whatever is kept comes before it
  Entry *entries_, *spare_;
  int32_t *steps_, *ends_, *inner_ends_;
};

}  // namespace meshattn::MESHATTN_TARGET
