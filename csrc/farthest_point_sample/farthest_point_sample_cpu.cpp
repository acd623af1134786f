// A thread per cloud. `buckets` sorts the points into compact buckets first. `scan` leaves them in their
// order, which costs nothing up front but lets a sample skip little.
#include <algorithm>

#include "cloud/batch.h"
#include "farthest_point_sample/distance_tree.h"
#include "farthest_point_sample/farthest_point_sample.h"
#include "farthest_point_sample/small_cloud.h"

namespace meshattn::MESHATTN_TARGET {
namespace {

template <class T, int fixed_dimensions>
class alignas(64) Sampler {
 public:
  Sampler(Arena& arena, const FarthestPointSample<T>& args)
      : dimensions_(args.dimensions),
        tree_(arena, args.size, args.dimensions),
        ties_(arena.take<Tie>(args.size)),
        words_(ceil_divide(args.size, 64)),
        is_tied_(arena.take<uint64_t>(words_)),
        slots_(arena.take<T*>(args.size)) {}

  // Returns the number of indices written, from `start` on.
  int64_t sample(const T* points, int32_t length, int32_t start, int64_t* indices, int64_t count,
                 bool use_buckets) {
    tree_.build(points, length, use_buckets, start);
    indices[0] = start;
    return 1 + take_farthest(tree_.add_sample({points + start * dimensions_, 1}), indices + 1, count - 1);
  }

 private:
  using Key = BitsOf<T>;

  struct Tie {
    int32_t index;
    T* slot;
  };

  // By index. A mask over the cloud sorts many ties in linear time.
  void sort_ties(Tie* end) {
    if (16 * (end - ties_) < words_)
      return std::sort(ties_, end, [](const Tie& a, const Tie& b) { return a.index < b.index; });
    memset(is_tied_, 0, words_ * sizeof(uint64_t));
    for (const Tie* tie = ties_; tie < end; ++tie)
      is_tied_[tie->index / 64] |= uint64_t(1) << tie->index % 64, slots_[tie->index] = tie->slot;
    Tie* next = ties_;
    for (int32_t word = 0; word < words_; ++word)
      for_each_bit(is_tied_[word], [&](int bit) { *next++ = {64 * word + bit, slots_[64 * word + bit]}; });
  }

  // Returns how many samples it found, given the largest distance so far.
  int64_t take_farthest(Key largest, int64_t* indices, int64_t count) {
    int64_t taken = 0;
    while (taken < count && largest >= 0) {
      // Distances only fall, so no other point can join these ties. Listing them once keeps lattices and
      // duplicates cheap, and keeps indices out of the inner loops.
      const Key tied = largest;
      Tie* end = ties_;
      tree_.find(tied, [&](T* slot) { *end++ = {tree_.index_at(slot), slot}; });
      if (end - ties_ > 1) sort_ties(end);
      for (const Tie* tie = ties_; tie < end && taken < count; ++tie) {
        if (tree_.key_at(tie->slot) != tied) continue;
        indices[taken++] = tie->index;
        if (tied == 0) continue;  // only duplicates are left, and no distance can change
        tree_.key_at(tie->slot) = tree_.kAbsent;
        largest = tree_.add_sample({tie->slot, kBucketSize});
      }
      if (tied == 0) break;
    }
    return taken;
  }

  int64_t dimensions_;
  DistanceTree<T, fixed_dimensions> tree_;
  Tie* ties_;
  int64_t words_;
  uint64_t* is_tied_;
  T** slots_;
};

// Resolves the cloud's start, calls sample(points, length, start, indices), and pads the indices.
template <class T, class Sample>
void sample_cloud(const FarthestPointSample<T>& args, int64_t cloud, const Sample& sample) {
  const T* points = args.points + cloud * args.size * args.dimensions;
  int64_t* indices = args.indices + cloud * args.count;
  const int32_t length = length_of(args.lengths, cloud, args.size);
  int64_t start = args.starts ? args.starts[cloud] : args.start;
  if (start < 0 || start >= length || !is_finite_point(points + start * args.dimensions, args.dimensions)) {
    start = 0;
    while (start < length && !is_finite_point(points + start * args.dimensions, args.dimensions)) ++start;
  }
  int64_t sample_count = start < length ? sample(points, length, int32_t(start), indices) : 0;
  for (; sample_count < args.count; ++sample_count) indices[sample_count] = -1;
}

template <class T, int fixed_dimensions>
void sample_clouds(const FarthestPointSample<T>& args, const Context& context) {
  const bool use_buckets = context.prefers("buckets", args.size > 512 && args.count > 32);
  const int threads = args.batch * args.size * args.count < 100000 ? 1 : context.threads;
  if constexpr (fixed_dimensions != kAnyDimensions) {
    if (args.size <= kMaxSmallCloudSize && !use_buckets) {
      return parallel_for(args.batch, threads, [&](int64_t cloud, int) {
        sample_cloud(args, cloud, [&](auto... arguments) {
          return sample_small_cloud<T, fixed_dimensions>(arguments..., args.count);
        });
      });
    }
  }
  // With fewer clouds than threads, any thread may take a cloud, so each cloud gets a sampler of its own.
  const bool per_cloud = args.batch < threads;
  auto* const samplers = in_scratch(context, [&](Arena& arena) {
    return make_array<Sampler<T, fixed_dimensions>>(arena, per_cloud ? args.batch : threads, args);
  });
  parallel_for(args.batch, threads, [&](int64_t cloud, int worker) {
    sample_cloud(args, cloud, [&](auto... arguments) {
      return samplers[per_cloud ? cloud : worker].sample(arguments..., args.count, use_buckets);
    });
  });
}

template <class T>
void run(const FarthestPointSample<T>& args, const Context& context) {
  if constexpr (std::is_same_v<T, float>) {
    if (args.dimensions == 3) return sample_clouds<T, 3>(args, context);
  }
  sample_clouds<T, kAnyDimensions>(args, context);
}

}  // namespace
}  // namespace meshattn::MESHATTN_TARGET

MESHATTN_EXPORT_FLOATS(MESHATTN_TARGET, FarthestPointSample)
