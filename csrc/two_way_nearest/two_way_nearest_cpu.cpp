#include "core/block.h"
#include "core/threads.h"
#include "knn/tree_search.h"
#include "two_way_nearest/screening.h"
#include "two_way_nearest/searches.h"

namespace meshattn::MESHATTN_TARGET {
namespace {

// A slice of a panel is three vectors wide, and a block of its products takes three quarters of the
// registers.
constexpr int kWidth = 48, kVectors = 3, kRows = kVectorBytes == 64 ? 8 : 4;
template <class T>
constexpr int kSlice = kVectors * kLanes<T>;
constexpr int kMostQueriesPerTask = 2048;

template <class T>
using Side = screening::Side<T, kWidth>;

// With a centre it subtracts that, and writes the norms too.
template <class T>
void pack(const Side<T>& side, int64_t cloud, int64_t number, const T* centre) {
  T* const panel = side.panel(cloud, number);
  const T* const points = side.point(cloud, number * kWidth);
  const int64_t dimensions = side.dimensions, held = smaller<int64_t>(side.count - number * kWidth, kWidth);
  for (int64_t axis = 0; axis < dimensions; ++axis) {
    const T origin = centre ? centre[axis] : 0;
    for (int point = 0; point < held; ++point)
      panel[axis * kWidth + point] = points[point * dimensions + axis] - origin;
    for (int point = held; point < kWidth; ++point) panel[axis * kWidth + point] = screening::kNotANumber<T>;
  }
  for (int left = 0; centre && left < kWidth; left += kSlice<T>) {
    Vector<T> norms[kVectors];
    sums_of_squares<kAnyDimensions>(norms, dimensions, [&](int64_t axis, int part) {
      return load(panel + axis * kWidth + left + part * kLanes<T>);
    });
    memcpy(side.norms_of(cloud) + number * kWidth + left, norms, sizeof norms);
  }
}

template <class T>
struct ScoredPanel {
  const T *packed, *norms;
  T* least;

  ScoredPanel(const Side<T>& side, int64_t cloud, int64_t number, int64_t other_group)
      : packed(side.panel(cloud, number)),
        norms(side.norms_of(cloud) + number * kWidth),
        least(side.least_in(cloud, other_group) + number * kWidth) {}

  void reset() const {
    for (int point = 0; point < kWidth; point += kLanes<T>) store(least + point, splat(kInfinity<T>));
  }
};

template <class T>
__attribute__((noinline)) void score_panels(const ScoredPanel<T>& rows, const ScoredPanel<T>& columns,
                                            int64_t dimensions) {
  for (int left = 0; left < kWidth; left += kSlice<T>) {
    for (int top = 0; top < kWidth; top += kRows) {
      Block<T, kVectors, kRows> block;
      block.clear();
      block.add_products(rows.packed + top, 1, kWidth, columns.packed + left, kWidth, dimensions);
      block.for_each([&](Vector<T>& sum, int row, int column) {
        sum = screening::score(splat(rows.norms[top + row]), load(columns.norms + left + column), sum);
      });
      MESHATTN_UNROLL
      for (int part = 0; part < kVectors; ++part) {
        T* const address = columns.least + left + part * kLanes<T>;
        Vector<T> least = load(address);
        MESHATTN_UNROLL
        for (int row = 0; row < kRows; ++row) least = smaller(block.sums[row][part], least);
        store(address, least);
      }
      MESHATTN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Vector<T> least = splat(rows.least[top + row]);
        MESHATTN_UNROLL
        for (int part = 0; part < kVectors; ++part) least = smaller(block.sums[row][part], least);
        rows.least[top + row] = smallest_lane(least);
      }
    }
  }
}

// Each panel of the group stays in the cache while all the rows pass by.
template <class T>
void sweep(const Side<T>& rows, const Side<T>& columns, int64_t cloud, int64_t group) {
  for (int64_t across = columns.first_panel(group); across < columns.first_panel(group + 1); ++across) {
    for (int64_t down = 0; down < rows.panels; ++down) {
      const ScoredPanel<T> of_rows(rows, cloud, down, group);
      const ScoredPanel<T> of_columns(columns, cloud, across, down / rows.panels_per_group);
      if (across == columns.first_panel(group)) of_rows.reset();
      if (down % rows.panels_per_group == 0) of_columns.reset();
      score_panels(of_rows, of_columns, rows.dimensions);
    }
  }
}

// The exact search for a run of queries. It meets points in index order, so a tie never displaces one.
template <class T>
class Search {
 public:
  Search(const Side<T>& queries, const Side<T>& points, int64_t cloud, int64_t first, int count)
      : queries_(queries),
        points_(points),
        cloud_(cloud),
        first_(first),
        count_(count),
        nearest_(queries.nearest + cloud * queries.count + first) {}

  void run() {
    find_limits();
    for (int query = 0; query < count_; ++query) best_[query] = kInfinity<T>, nearest_[query] = -1;
    for (int64_t group = 0; group < points_.groups; ++group) {
      const T* const least = queries_.least_in(cloud_, group) + first_;
      int chosen[kMostQueriesPerTask], count = 0;
      for (int query = 0; query < count_; query += kLanes<T>) {
        for (uint32_t bits = mask_bits(load(least + query) <= load(limits_ + query)); bits; bits &= bits - 1)
          chosen[count++] = query + __builtin_ctz(bits);
      }
      for (int64_t panel = points_.first_panel(group); panel < points_.first_panel(group + 1); ++panel) {
        int done = 0;
        for (; done + kTogether <= count; done += kTogether) visit<kTogether>(panel, chosen + done);
        for (; done < count; ++done) visit<1>(panel, chosen + done);
      }
    }
  }

 private:
  static constexpr int kTogether = kRows / 2;

  void find_limits() {
    const int padded = int(round_up(count_, kLanes<T>));
    for (int query = 0; query < padded; ++query) limits_[query] = kInfinity<T>;
    for (int64_t group = 0; group < points_.groups; ++group) {
      const T* const least = queries_.least_in(cloud_, group) + first_;
      for (int query = 0; query < padded; query += kLanes<T>)
        store(limits_ + query, smaller(load(least + query), load(limits_ + query)));
    }
    for (int query = 0; query < count_; ++query) {
      limits_[query] = screening::score_limit(limits_[query], queries_.norms_of(cloud_)[first_ + query],
                                              queries_.point(cloud_, first_ + query), queries_.dimensions);
    }
    for (int query = count_; query < padded; ++query) limits_[query] = screening::kNotANumber<T>;
  }

  template <int together>
  void visit(int64_t number, const int* chosen) {
    const T* const panel = points_.panel(cloud_, number);
    const T* coordinates[together];
    for (int slot = 0; slot < together; ++slot)
      coordinates[slot] = queries_.point(cloud_, first_ + chosen[slot]);
    for (int left = 0; left < kWidth; left += kSlice<T>) {
      Vector<T> distances[together * kVectors];
      sums_of_squares<kAnyDimensions>(
          distances, points_.dimensions, [&](int64_t axis, int item) __attribute__((always_inline)) {
            return load(panel + axis * kWidth + left + item % kVectors * kLanes<T>) -
                   coordinates[item / kVectors][axis];
          });
      MESHATTN_UNROLL
      for (int item = 0; item < together * kVectors; ++item)
        offer(chosen[item / kVectors], distances[item], number * kWidth + left + item % kVectors * kLanes<T>);
    }
  }

  MESHATTN_INLINE void offer(int query, Vector<T> distances, int64_t first_index) {
    if (!mask_bits(distances < best_[query])) return;
    const T least = smallest_lane(smaller(distances, splat(kInfinity<T>)));
    best_[query] = least;
    nearest_[query] = first_index + __builtin_ctz(mask_bits(distances == least));
  }

  const Side<T>&queries_, &points_;
  const int64_t cloud_, first_;
  const int count_;
  int64_t* const nearest_;
  T limits_[kMostQueriesPerTask], best_[kMostQueriesPerTask];
};

// The boxes of knn rule out most pairs if the points have few coordinates, lie near a surface or form
// clusters. Where a tree costs little beside the products, a trial on the first clouds tells.
template <class T>
bool products_pay(const TwoWayNearest<T>& args, const Context& context) {
  const int64_t fewer = smaller(args.x_count, args.y_count), more = larger(args.x_count, args.y_count);
  if (args.dimensions <= 6 || fewer < 16) return false;
  if (args.dimensions > 128 || fewer < 64 * args.dimensions) return args.dimensions > 12;
  auto boxes = in_scratch(
      context, [&](Arena& arena) { return BoxTree<T, kAnyDimensions>(arena, fewer, args.dimensions); });
  boxes.build(fewer == args.x_count ? args.x : args.y, int32_t(fewer), true);
  // Testing a point in a tree waits on memory, and takes about as long as a quarter of a vector of products.
  const double pairs_per_query = double(fewer) * more / (fewer + more);
  BestOfLanes<T> nearest;
  return !TreeSearch(boxes).beats(pairs_per_query * 4 / kLanes<float>,
                                  fewer == args.x_count ? args.y : args.x, more, nearest);
}

template <class T>
void run(const TwoWayNearest<T>& args, const Context& context) {
  if (!context.prefers("products", !*context.variant && products_pay(args, context)))
    return search_each_way<Target::MESHATTN_TARGET>(args, context);

  const auto plan =
      in_scratch(context, [&](Arena& arena) { return screening::Plan<T, kWidth>(args, arena); });
  const Side<T>&rows = plan.rows, &columns = plan.columns;
  const int threads =
      double(args.batch) * rows.count * columns.count * args.dimensions < 1e6 ? 1 : context.threads;
  const auto in_each_cloud = [&](int64_t tasks, const auto& body) {
    parallel_for(args.batch * tasks, threads, [&](int64_t task, int) { body(task / tasks, task % tasks); });
  };
  const auto pack_both = [&](bool centred) {
    in_each_cloud(rows.panels + columns.panels, [&](int64_t cloud, int64_t panel) {
      const T* const centre = centred ? plan.centres + cloud * args.dimensions : nullptr;
      panel < rows.panels ? pack(rows, cloud, panel, centre)
                          : pack(columns, cloud, panel - rows.panels, centre);
    });
  };
  const auto search = [&](const Side<T>& queries, const Side<T>& points) {
    // Long runs, since each reads the other cloud once.
    const int64_t share = ceil_divide(queries.count, ceil_divide(threads, args.batch));
    const int64_t length = smaller<int64_t>(round_up(share, kLanes<T>), kMostQueriesPerTask);
    in_each_cloud(ceil_divide(queries.count, length), [&](int64_t cloud, int64_t task) {
      Search<T>(queries, points, cloud, task * length, int(smaller(queries.count - task * length, length)))
          .run();
    });
  };

  in_each_cloud(1, [&](int64_t cloud, int64_t) {
    for (int64_t axis = 0; axis < args.dimensions; ++axis) {
      plan.centres[cloud * args.dimensions + axis] =
          screening::estimate_center(columns.point(cloud, 0), columns.count, args.dimensions, axis);
    }
  });
  pack_both(true);
  in_each_cloud(columns.groups, [&](int64_t cloud, int64_t group) { sweep(rows, columns, cloud, group); });
  pack_both(false);
  search(rows, columns);
  search(columns, rows);
}

}  // namespace
}  // namespace meshattn::MESHATTN_TARGET

MESHATTN_EXPORT_FLOATS(MESHATTN_TARGET, TwoWayNearest)
