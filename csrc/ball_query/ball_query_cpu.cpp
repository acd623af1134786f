// `scan` walks the cloud in index order until a query is full. `grid` walks a few hash slots, each also in
// index order, and merges what they give. It sees only three coordinates, so clouds with more use `buckets`,
// a tree of boxes. Unless one is forced, a few trial scans choose for each cloud.
#include "ball_query/hash_grid.h"
#include "cloud/batch.h"
#include "cloud/box_tree.h"
#include "cloud/selection.h"

namespace meshattn::MESHATTN_TARGET {
namespace {

constexpr int kStep = 32;  // points tested between two checks for a full query

// One thread's lists of neighbours.
template <class T>
struct Lists {
  int32_t *found, *best, *merged;
  Pool<T>* pool;  // for `buckets`

  Lists(Arena& arena, const BallQuery<T>& args, bool uses_buckets) {
    const int64_t room = smaller(args.count, args.size) + kStep + kGroup;
    found = arena.take<int32_t>(room), best = arena.take<int32_t>(room), merged = arena.take<int32_t>(room);
    pool = make_array<Pool<T>>(arena, uses_buckets, args.count, args.size);
  }
};

// Merges two ascending lists that each end in INT32_MAX, without branching on their contents.
void merge(const int32_t* a, const int32_t* b, int32_t* merged, int32_t count) {
  for (int32_t position = 0; position < count; ++position) {
    const bool from_a = *a < *b;
    merged[position] = smaller(*a, *b);
    a += from_a, b += !from_a;
  }
}

template <class T, int fixed_dimensions, bool uses_buckets>
class alignas(64) Cloud {
 public:
  Cloud(Arena& arena, const BallQuery<T>& args)
      : grid_(HashGrid<T>::around(args)),
        dimensions_(args.dimensions),
        stride_(column_stride(args.size)),
        count_(int32_t(smaller(args.count, args.size))),
        squared_radius_(args.radius * args.radius),
        columns_(arena.take<T>(stride_ * args.dimensions)) {
    if constexpr (uses_buckets) {
      boxes_ = make_array<BoxTree<T, fixed_dimensions>>(arena, 1, args.size, args.dimensions);
    } else {
      sorted_columns_ = arena.take<T>(stride_ * args.dimensions);
      sorted_indices_ = arena.take<int32_t>(stride_);
      point_slots_ = arena.take<uint32_t>(stride_);
      slot_starts_ = arena.take<int32_t>(grid_.slots + 3);
    }
  }

  void prepare(const BallQuery<T>& args, int64_t cloud, const Context& context, Lists<T> lists) {
    const T* const points = args.points + cloud * args.size * dimensions();
    const int32_t length = length_ = length_of(args.lengths, cloud, args.size);
    const int64_t stride = stride_;
    T* const columns = columns_;
    for (int64_t index = 0; index < length; ++index) {
      for (int64_t axis = 0; axis < dimensions(); ++axis)
        columns[axis * stride + index] = points[index * dimensions() + axis];
    }
    is_sorted_ = context.prefers(uses_buckets ? "buckets" : "grid",
                                 !*context.variant && sorting_pays(args, cloud, lists));
    if (!is_sorted_) return;
    if constexpr (uses_buckets) {
      boxes_->build(points, length, true);
    } else {
      sort_into_slots(points);
    }
  }

  void answer(const BallQuery<T>& args, int64_t cloud, int64_t begin, int64_t end, Lists<T> lists) const {
    const int32_t query_length = length_of(args.query_lengths, cloud, args.query_count);
    const int64_t count = args.count;
    for (int64_t number = begin; number < end; ++number) {
      const int64_t row = cloud * args.query_count + number;
      const T* query = args.queries + row * dimensions();
      const bool is_valid = number < query_length && is_finite_point(query, dimensions());
      int64_t* const indices = args.indices + row * count;
      if (uses_buckets && is_sorted_ && is_valid) {
        search_buckets(query, *lists.pool, indices);
        continue;
      }
      const int32_t found = !is_valid                     ? 0
                            : !uses_buckets && is_sorted_ ? search_grid(query, lists)
                                                          : scan(query, lists.best);
      const int32_t* const best = lists.best;
      const int32_t longest = count_;
      for (int32_t position = 0; position < longest; ++position)
        indices[position] = best[position] | -(position >= found);
      for (int64_t position = longest; position < count; ++position) indices[position] = -1;
    }
  }

 private:
  int64_t dimensions() const { return fixed_dimensions ? fixed_dimensions : dimensions_; }

  // Lists the first positions in [begin, end) inside the ball, until is_useless(position). Returns how many.
  template <class IsUseless>
  MESHATTN_INLINE int32_t collect(const T* columns, int32_t begin, int32_t end,
                                  const Centre<T, fixed_dimensions>& centre, int32_t* found,
                                  IsUseless is_useless) const {
    const int64_t stride = stride_, axes = dimensions();
    const Vector<T> limit = splat(squared_radius_);
    int32_t *next = found, *const full = found + count_;
    for (int32_t first = begin; first < end && next < full && !is_useless(first); first += kStep) {
      uint64_t inside = bits_where<T, kStep>([&](int offset) {
        return squared_distances(columns + first + offset, stride, axes, centre) < limit;
      });
      inside &= (uint64_t(1) << smaller(end - first, kStep)) - 1;
      for (int group = 0; group < kStep; group += kGroup)
        next = append_positions(next, uint8_t(inside >> group), first + group);
    }
    return int32_t(smaller(next, full) - found);
  }

  int32_t scan(const T* query, int32_t* found) const {
    return collect(columns_, 0, length_, {query, 1}, found, [](int32_t) { return false; });
  }

  // Costs are counted in points scanned.
  bool sorting_pays(const BallQuery<T>& args, int64_t cloud, Lists<T> lists) const {
    constexpr int kTrials = 8;
    const int64_t queries = length_of(args.query_lengths, cloud, args.query_count);
    if (queries == 0 || count_ == 0) return false;
    const int64_t sorted_cost =
        (uses_buckets ? 128 : 32) * int64_t(length_) / queries + 1024 + 32 * int64_t(count_);
    if (length_ <= sorted_cost) return false;
    int64_t scanned = 0;
    for (int trial = 0; trial < kTrials && scanned <= kTrials * sorted_cost; ++trial) {
      const int64_t row = cloud * args.query_count + (2 * trial + 1) * queries / (2 * kTrials);
      scanned +=
          scan(args.queries + row * dimensions(), lists.found) == count_ ? lists.found[count_ - 1] : length_;
    }
    return scanned > kTrials * sorted_cost;
  }

  // A counting sort, which keeps each slot in index order. Non-finite points get a slot that no query reads.
  void sort_into_slots(const T* points) {
    const HashGrid<T> grid = grid_;
    const int64_t stride = stride_, axes = dimensions();
    const int32_t length = length_;
    const T* const columns = columns_;
    uint32_t* const slots = point_slots_;
    for (int64_t index = 0; index < length; ++index) {
      const uint32_t slot = grid.slot_of_point(columns + index, stride, axes);
      slots[index] = is_finite_point(columns + index, axes, stride) ? slot : grid.slots;
    }

    // Offset by two, so that filling each slot leaves its start where a query looks for it.
    int32_t* const starts = slot_starts_;
    memset(starts, 0, (grid.slots + 3) * sizeof(int32_t));
    for (int32_t index = 0; index < length; ++index) ++starts[slots[index] + 2];
    int32_t total = 0;
    for (uint32_t slot = 2; slot < grid.slots + 2; ++slot) starts[slot] = total += starts[slot];
    int32_t* const indices = sorted_indices_;
    for (int32_t index = 0; index < length; ++index) indices[starts[slots[index] + 1]++] = index;

    T* const sorted = sorted_columns_;
    for (int32_t position = 0; position < total; ++position) {
      const T* point = points + indices[position] * axes;
      for (int64_t axis = 0; axis < axes; ++axis) sorted[axis * stride + position] = point[axis];
    }
  }

  // Leaves the neighbours in lists.best, and returns their number.
  int32_t search_grid(const T* query, Lists<T>& lists) const {
    const CellBox box = grid_.box_around(query, dimensions());
    if (!box.is_searchable()) return scan(query, lists.best);

    // The query's own cell goes first: it gives the most neighbours, and so cuts the others short.
    const uint32_t own_slot = grid_.slot_of_point(query, 1, dimensions());
    uint32_t slots[kMostCells + 1] = {own_slot};
    int slot_count = 1;
    for (uint32_t z = 0; z < box.sides[2]; ++z) {
      for (uint32_t y = 0; y < box.sides[1]; ++y) {
        for (uint32_t x = 0; x < box.sides[0]; ++x) {
          const uint32_t slot = grid_.slot_of_cell(box.corner[0] + x, box.corner[1] + y, box.corner[2] + z);
          slots[slot_count] = slot;
          slot_count += (slot != own_slot) & (slot_starts_[slot] < slot_starts_[slot + 1]);
        }
      }
    }

    const Centre<T, fixed_dimensions> centre(query, 1);
    const int32_t* const indices = sorted_indices_;
    int32_t held = 0, worst = INT32_MAX;
    for (int visited = 0; visited < slot_count; ++visited) {
      const int32_t* range = slot_starts_ + slots[visited];
      int32_t* const found = lists.found;
      const int32_t added = collect(sorted_columns_, range[0], range[1], centre, found,
                                    [&](int32_t position) { return indices[position] > worst; });
      if (added == 0) continue;
      for (int32_t position = 0; position < added; ++position) found[position] = indices[found[position]];
      if (held == 0) {
        lists.found = lists.best, lists.best = found;
      } else {
        found[added] = lists.best[held] = INT32_MAX;
        int32_t* const merged = lists.merged;
        merge(found, lists.best, merged, smaller(held + added, count_));
        lists.merged = lists.best, lists.best = merged;
      }
      held = smaller(held + added, count_);
      if (held == count_) worst = lists.best[held - 1];
    }
    return held;
  }

  // A neighbour's rank is its index. Rounding that to a T only makes ties, which the index then breaks.
  void search_buckets(const T* query, Pool<T>& pool, int64_t* indices) const {
    pool.start();
    boxes_->for_each_bucket_near(query, squared_radius_, [&](const T* bucket) {
      alignas(64) T ranks[kBucketSize];
      const T* const index_bits = boxes_->index_bits(bucket);
      boxes_->bucket_distances(bucket, {query, 1}, ranks);
      for (int offset = 0; offset < kBucketSize; offset += kLanes<T>) {
        const auto numbers = __builtin_convertvector(bit_cast<Mask<T>>(load(index_bits + offset)), Vector<T>);
        store(ranks + offset, load(ranks + offset) < squared_radius_ ? numbers : splat(kInfinity<T>));
      }
      pool.offer(ranks, index_bits);
    });
    pool.finish(nullptr, indices);
  }

  HashGrid<T> grid_;
  int64_t dimensions_, stride_;
  int32_t count_, length_ = 0;
  bool is_sorted_ = false;
  T squared_radius_;
  T *columns_, *sorted_columns_ = nullptr;
  int32_t *sorted_indices_ = nullptr, *slot_starts_ = nullptr;
  uint32_t* point_slots_ = nullptr;
  BoxTree<T, fixed_dimensions>* boxes_ = nullptr;
};

template <int fixed_dimensions, bool uses_buckets, class T>
void query_clouds(const BallQuery<T>& args, const Context& context) {
  using Workspace = Cloud<T, fixed_dimensions, uses_buckets>;
  answer_queries<Workspace>(
      args, context, [&](Arena& arena) { return make_array<Lists<T>>(arena, 1, args, uses_buckets); },
      [&](Workspace& workspace, int64_t cloud, const Lists<T>* lists) {
        workspace.prepare(args, cloud, context, *lists);
      },
      [&](const Workspace& workspace, int64_t cloud, int64_t begin, int64_t end, const Lists<T>* lists) {
        workspace.answer(args, cloud, begin, end, *lists);
      });
}

template <class T>
void run(const BallQuery<T>& args, const Context& context) {
  if (context.prefers("buckets", args.dimensions > 3))
    return query_clouds<kAnyDimensions, true>(args, context);
  if constexpr (std::is_same_v<T, float>) {
    if (args.dimensions == 3) return query_clouds<3, false>(args, context);
  }
  query_clouds<kAnyDimensions, false>(args, context);
}

}  // namespace
}  // namespace meshattn::MESHATTN_TARGET

MESHATTN_EXPORT_FLOATS(MESHATTN_TARGET, BallQuery)
