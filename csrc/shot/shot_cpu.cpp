// Each point packs its neighbours from a tree of boxes into columns, and reads them three times: for its
// frame's axes, for their signs, and for the histogram. One thread does all of that, in the tree's order, so
// the result does not depend on the number of threads.
#include "cloud/batch.h"
#include "cloud/box_tree.h"
#include "shot/shot.h"
#include "shot/votes.h"

namespace meshattn::MESHATTN_TARGET {
namespace {

using namespace shot;

// A bucket's rows are the three coordinates, the indices, and the three of the unit normals.
template <class T>
using Tree = BoxTree<T, 3, 3>;
constexpr int kIndexRow = 3, kNormalRow = 4;

// One thread's view of one point's neighbours. If they overflow its columns, each pass finds them again.
template <class T>
class alignas(64) Neighbourhood {
 public:
  Neighbourhood(Arena& arena, const Shot<T>& args)
      : reach_(args.radius), columns_(arena.take<T>(kColumns * kStride)) {}

  void describe(const Tree<T>& tree, const T* point, T* descriptor) {
    tree_ = &tree, point_ = point, holds_all_ = false;
    memset(descriptor, 0, kShotChannels * sizeof(T));
    Frame<T> frame;
    if (!find_frame<V>(*this, frame)) return;
    for_each_batch([&] { add_votes(frame, descriptor); });
    V squares = {};
    for (int channel = 0; channel < kShotChannels; channel += kLanes<T>)
      squares += load(descriptor + channel) * load(descriptor + channel);
    const T scale = 1 / square_root(sum_of_lanes(squares));
    for (int channel = 0; channel < kShotChannels; ++channel) descriptor[channel] *= scale;
  }

  template <int count, class TermsOf>
  Terms<T, count> sum(const TermsOf& terms_of) {
    Terms<T, count> totals = {};
    for_each_batch([&] {
      V sums[count] = {};
      for (int32_t first = 0; first < held_; first += kLanes<T>) {
        const Terms<V, count> terms = terms_of(neighbours_from(first));
        MESHATTN_UNROLL
        for (int term = 0; term < count; ++term) sums[term] += terms.values[term];
      }
      MESHATTN_UNROLL
      for (int term = 0; term < count; ++term) totals.values[term] += sum_of_lanes(sums[term]);
    });
    return totals;
  }

 private:
  using V = Vector<T>;
  static constexpr int kColumns = 6, kCapacity = 2048, kStride = kCapacity + kBucketSize + 16;

  MESHATTN_INLINE Neighbour<V> neighbours_from(int32_t first) const {
    const T* row = columns_ + first;
    const Triple<V> offset = {load(row) - point_[0], load(row + kStride) - point_[1],
                              load(row + 2 * kStride) - point_[2]};
    return {offset.times(splat(reach_.radii_per_unit)),
            {load(row + 3 * kStride), load(row + 4 * kStride), load(row + 5 * kStride)}};
  }

  // A batch has its own histogram, so that rounding does not build up over a huge neighbourhood.
  void add_votes(const Frame<T>& frame, T* descriptor) const {
    constexpr int kRun = 128;  // votes are worked out this many ahead, which hides their latency
    alignas(64) T histogram[kShotChannels] = {};
    alignas(64) T weights[kVotes][kRun];
    alignas(64) BitsOf<T> channels[kVotes][kRun];
    for (int32_t first = 0; first < held_; first += kRun) {
      const int count = smaller(held_ - first, kRun);
      for (int place = 0; place < count; place += kLanes<T>) {
        const Votes<V> votes = votes_of(neighbours_from(first + place), frame);
        MESHATTN_UNROLL
        for (int vote = 0; vote < kVotes; ++vote) {
          store(weights[vote] + place, votes.weights[vote]);
          store(channels[vote] + place, __builtin_convertvector(votes.channels[vote], Vector<BitsOf<T>>));
        }
      }
      for (int place = 0; place < count; ++place) {
        MESHATTN_UNROLL
        for (int vote = 0; vote < kVotes; ++vote) histogram[channels[vote][place]] += weights[vote][place];
      }
    }
    for (int channel = 0; channel < kShotChannels; ++channel) descriptor[channel] += histogram[channel];
  }

  // Calls visit() with each batch of neighbours in the columns.
  template <class Visit>
  void for_each_batch(const Visit& visit) {
    if (!holds_all_) {
      held_ = 0, holds_all_ = true;
      tree_->for_each_bucket_near(point_, reach_.most, [&](const T* bucket) {
        if (held_ > kCapacity) pad(), visit(), held_ = 0, holds_all_ = false;
        pack(bucket);
      });
      pad();
    }
    visit();
  }

  void pack(const T* bucket) {
    const Centre<T, 3> centre(point_, 1);
    const uint64_t inside = bits_where<T, kBucketSize>([&](int offset) {
      return reach_.contains(squared_distances(bucket + offset, kBucketSize, 3, centre));
    });
    if (!inside) return;
    T* end = columns_ + held_;
    for (int group = 0; group < kBucketSize; group += kGroup) {
      const uint8_t bits = uint8_t(inside >> group);
      MESHATTN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        const T* row = bucket + (column < 3 ? column : kNormalRow + column - 3) * kBucketSize;
        write_partitioned(row + group, bits, end + column * kStride, end + column * kStride);
      }
      end += __builtin_popcount(bits);
    }
    held_ += __builtin_popcountll(inside);
  }

  // Fills the last vector with neighbours that add nothing.
  void pad() {
    for (int column = 0; column < kColumns; ++column)
      store(columns_ + column * kStride + held_, splat(column < 3 ? point_[column] : T(0)));
  }

  Reach<T> reach_;
  T* columns_;
  const Tree<T>* tree_ = nullptr;
  const T* point_ = nullptr;
  int32_t held_ = 0;
  bool holds_all_ = false;
};

template <class T>
class alignas(64) Cloud {
 public:
  Cloud(Arena& arena, const Shot<T>& args)
      : tree_(arena, args.size, 3), order_(arena.take<int32_t>(args.size)) {}

  void prepare(const Shot<T>& args, int64_t cloud) {
    const int64_t first = cloud * args.size;
    tree_.build(args.points + first * 3, int32_t(args.size), true);
    finite_ = 0;
    for (int64_t number = 0; number < tree_.entries(0); ++number) {
      T* place = tree_.bucket(number);
      for (const T* end = place + kBucketSize; place < end && !isnan(*place); ++place) {
        const int32_t index = order_[finite_++] =
            int32_t(bit_cast<BitsOf<T>>(place[kIndexRow * kBucketSize]));
        const Triple<T> normal = unit_or_zero(args.normals + (first + index) * 3);
        T* const row = place + kNormalRow * kBucketSize;
        row[0] = normal.x, row[kBucketSize] = normal.y, row[2 * kBucketSize] = normal.z;
      }
    }
    for (int64_t row = first; row < first + args.size; ++row) {
      if (!is_finite_point(args.points + row * 3, 3))
        memset(args.descriptors + row * kShotChannels, 0, kShotChannels * sizeof(T));
    }
  }

  // Points go in the tree's order, so that each finds its neighbours in the cache.
  void describe(const Shot<T>& args, int64_t cloud, int64_t begin, int64_t end,
                Neighbourhood<T>& neighbourhood) const {
    for (int64_t place = begin; place < smaller(end, finite_); ++place) {
      const int64_t row = cloud * args.size + order_[place];
      neighbourhood.describe(tree_, args.points + row * 3, args.descriptors + row * kShotChannels);
    }
  }

 private:
  Tree<T> tree_;
  int32_t* order_;
  int64_t finite_ = 0;
};

template <class T>
void run(const Shot<T>& args, const Context& context) {
  struct Search : Shot<T> {
    int64_t query_count;
  };
  const Search search{args, args.size};
  answer_queries<Cloud<T>>(
      search, context, [&](Arena& arena) { return make_array<Neighbourhood<T>>(arena, 1, args); },
      [&](Cloud<T>& workspace, int64_t cloud, Neighbourhood<T>*) { workspace.prepare(args, cloud); },
      [&](const Cloud<T>& workspace, int64_t cloud, int64_t begin, int64_t end,
          Neighbourhood<T>* neighbourhood) { workspace.describe(args, cloud, begin, end, *neighbourhood); });
}

}  // namespace
}  // namespace meshattn::MESHATTN_TARGET

MESHATTN_EXPORT_FLOATS(MESHATTN_TARGET, Shot)
