// `buckets` descends a tree of boxes, nearest first, until the next box lies beyond the farthest neighbour.
// `scan` tests every point, which is quicker for few queries, or for points that fill many dimensions.
#include "cloud/batch.h"
#include "knn/knn.h"
#include "knn/tree_search.h"

namespace meshattn::MESHATTN_TARGET {
namespace {

// A scan takes this many queries through each bucket while it is in the cache, unless their neighbours would
// not fit there.
int64_t queries_together(int64_t count) { return count <= 1024 ? 16 : 1; }

template <class T, int fixed_dimensions>
class alignas(64) Cloud {
 public:
  Cloud(Arena& arena, const Knn<T>& args) : boxes_(arena, args.size, args.dimensions) {}

  template <class Selection>
  void prepare(const Knn<T>& args, int64_t cloud, const Context& context, Selection& selection) {
    const T* const points = args.points + cloud * args.size * args.dimensions;
    const int32_t length = length_of(args.lengths, cloud, args.size);
    const int64_t queries = length_of(args.query_lengths, cloud, args.query_count);
    // With many coordinates, boxes rule out little unless the points lie near a surface or in clusters. Only
    // a trial tells, and its tree must cost little beside a scan.
    const bool needs_trial = args.dimensions > 8;
    const bool may_pay = needs_trial ? length >= 512 && queries >= 16 * args.dimensions
                                     : length > 2 * kBucketSize && queries >= 32;
    is_compact_ = context.prefers("buckets", may_pay);
    boxes_.build(points, length, is_compact_);
    if (is_compact_ && needs_trial && !*context.variant) {
      const T* const first_query = args.queries + cloud * args.query_count * args.dimensions;
      is_compact_ = TreeSearch(boxes_).beats(0.6 * length, first_query, queries, selection);
      if (!is_compact_) boxes_.build(points, length, false);
    }
  }

  template <class Selection>
  void answer(const Knn<T>& args, int64_t cloud, int64_t begin, int64_t end, Selection* selections) const {
    const int64_t dimensions = boxes_.dimensions(), together = is_compact_ ? 1 : queries_together(args.count);
    const int64_t used_end = smaller<int64_t>(length_of(args.query_lengths, cloud, args.query_count), end);
    const TreeSearch tree(boxes_);
    for (int64_t first = begin; first < end; first += together) {
      const int64_t rows = smaller(end - first, together), used = smaller(used_end - first, rows);
      const int64_t first_row = cloud * args.query_count + first;
      const T* const queries = args.queries + first_row * dimensions;
      for (int64_t row = 0; row < rows; ++row) selections[row].start();
      if (!is_compact_) {
        for (int64_t bucket = 0; bucket < boxes_.entries(0); ++bucket) {
          for (int64_t row = 0; row < used; ++row)
            tree.offer_bucket(bucket, {queries + row * dimensions, 1}, selections[row]);
        }
      } else if (used > 0) {
        tree.search(queries, *selections);
      }
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t place = (first_row + row) * args.count;
        selections[row].finish(args.squared_distances + place, args.indices + place);
      }
    }
  }

 private:
  BoxTree<T, fixed_dimensions> boxes_;
  bool is_compact_ = false;
};

template <class Selection, int fixed_dimensions, class T>
void search_with(const Knn<T>& args, const Context& context) {
  using Workspace = Cloud<T, fixed_dimensions>;
  const int64_t together = queries_together(args.count);
  answer_queries<Workspace>(
      args, context,
      [&](Arena& arena) { return make_array<Selection>(arena, together, args.count, args.size); },
      [&](Workspace& workspace, int64_t cloud, Selection* selections) {
        workspace.prepare(args, cloud, context, *selections);
      },
      [&](const Workspace& workspace, int64_t cloud, int64_t begin, int64_t end, Selection* selections) {
        workspace.answer(args, cloud, begin, end, selections);
      });
}

template <int fixed_dimensions, class T>
void search_clouds(const Knn<T>& args, const Context& context) {
  if (args.count == 1) return search_with<BestOfLanes<T>, fixed_dimensions>(args, context);
  if constexpr (std::is_same_v<T, float>) {
    if (args.count <= SortedLanes<2>::kCapacity)
      return search_with<SortedLanes<2>, fixed_dimensions>(args, context);
    if (args.count <= SortedLanes<4>::kCapacity)
      return search_with<SortedLanes<4>, fixed_dimensions>(args, context);
    if (args.count <= SortedLanes<8>::kCapacity)
      return search_with<SortedLanes<8>, fixed_dimensions>(args, context);
  }
  search_with<Pool<T>, fixed_dimensions>(args, context);
}

template <class T>
void run(const Knn<T>& args, const Context& context) {
  if (args.dimensions == 3) return search_clouds<3>(args, context);
  search_clouds<kAnyDimensions>(args, context);
}

}  // namespace
}  // namespace meshattn::MESHATTN_TARGET

MESHATTN_EXPORT_FLOATS(MESHATTN_TARGET, Knn)
