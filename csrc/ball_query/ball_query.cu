// A warp per query. `scan` walks the cloud in index order, packs hits with a ballot and stops when the query
// is full. `grid` gathers hits from a few hash slots and sorts them, so the order in which atomics filled
// those slots never shows.
#include "ball_query/slot_sort.cuh"
#include "ball_query/warp_search.cuh"

namespace meshattn::cuda {
namespace {

constexpr int kScanWarps = 8;
constexpr int kGridWarps = 4;
constexpr int kMinResidentBlocks = 8;      // without this bound, ptxas spills registers on some GPUs
constexpr int kMostGridNeighbours = 2048;  // twice as many must fit in shared memory for each warp

template <class T>
__device__ __forceinline__ Query<T> query_of(const BallQuery<T>& args, int64_t cloud, int64_t number) {
  const int64_t row = cloud * args.query_count + number;
  const T* centre = args.queries + row * args.dimensions;
  const bool is_valid = number < length_of(args.query_lengths, cloud, args.query_count) &&
                        is_finite_point(centre, args.dimensions);
  return {centre,     args.indices + row * args.count, args.dimensions,
          args.count, args.radius * args.radius,       is_valid};
}

// A block answers consecutive queries of one cloud.
template <class T, int fixed_dimensions>
__global__ void __launch_bounds__(kScanWarps* kWarpSize)
    scan_clouds(BallQuery<T> args, int blocks_per_cloud) {
  const int64_t cloud = blockIdx.x / blocks_per_cloud;
  const int64_t number = blockIdx.x % blocks_per_cloud * kScanWarps + warp_id();
  if (number >= args.query_count) return;
  const T* points = args.points + cloud * args.size * args.dimensions;
  const int32_t length = length_of(args.lengths, cloud, args.size);
  const Query<T> query = query_of(args, cloud, number);
  query.pad_from(query.is_valid ? scan<fixed_dimensions>(query, points, length) : 0);
}

template <class T>
struct SortedClouds {
  int32_t* indices;  // (batch, size)
  T* columns;        // (batch, dimensions, size)

  __device__ void place(const SlotTables<T>& tables, int64_t cloud, int64_t row, int32_t position) const {
    indices[cloud * tables.size + position] = int32_t(row - cloud * tables.size);
    for (int64_t axis = 0; axis < tables.dimensions; ++axis)
      columns[(cloud * tables.dimensions + axis) * tables.size + position] =
          tables.points[row * tables.dimensions + axis];
  }
};

template <class T, int fixed_dimensions>
__global__ void __launch_bounds__(kGridWarps* kWarpSize, kMinResidentBlocks)
    search_grids(BallQuery<T> args, SlotTables<T> tables, SortedClouds<T> sorted, int capacity) {
  MESHATTN_DYNAMIC_SHARED(int32_t, buffers);
  const int64_t row = global_thread_id() / kWarpSize, cloud = row / args.query_count;
  if (cloud >= args.batch) return;
  const Query<T> query = query_of(args, cloud, row % args.query_count);
  if (!query.is_valid) return query.pad_from(0);

  const CellBox box = tables.grid.box_around(query.centre, args.dimensions);
  const Span span = box.is_searchable() ? tables.span_of_lane(cloud, box) : Span{};

  // In a crowded neighbourhood a scan probably fills the query sooner. It gets as many points as the grid
  // would read, so trying it at most doubles the work.
  const int32_t length = length_of(args.lengths, cloud, args.size);
  const int32_t candidates = box.is_searchable() ? warp_sum(span.size) : length;
  if (candidates == length || int64_t(candidates) * candidates > 4 * args.count * length) {
    const int32_t found =
        scan<fixed_dimensions>(query, args.points + cloud * args.size * args.dimensions, candidates);
    if (found == args.count || candidates == length) return query.pad_from(found);
    __syncwarp();  // other lanes are about to overwrite these indices
  }

  const Ball<T, fixed_dimensions> ball(query);
  const T* columns = sorted.columns + cloud * args.dimensions * args.size;
  const int32_t* indices = sorted.indices + cloud * args.size;
  LowestIndices lowest(buffers + warp_id() * capacity, capacity, int(args.count));
  for_each_span(span, [&](int32_t begin, int32_t end) {
    for (int32_t first = begin; first < end; first += kWarpSize) {
      const int32_t position = smaller(first + lane_id(), end - 1);
      lowest.offer(indices[position],
                   ball.contains(columns + position, args.size) && first + lane_id() < end);
    }
  });
  query.pad_from(lowest.write(query.indices));
}

template <class T, int fixed_dimensions>
void run_grid(const BallQuery<T>& args, const Context& context) {
  SlotTables<T> tables{
      HashGrid<T>::around(args), args.points, args.lengths, args.batch, args.size, args.dimensions};
  const SortedClouds<T> sorted = in_scratch(context, [&](Arena& arena) {
    tables.allocate(arena);
    const int64_t rows = args.batch * args.size;
    return SortedClouds<T>{arena.take<int32_t>(rows), arena.take<T>(rows * args.dimensions)};
  });
  sort_into_slots(tables, sorted, context);

  int capacity = 4 * kWarpSize;
  while (capacity < 2 * args.count) capacity *= 2;
  const LaunchShape shape{dim3(ceil_divide(args.batch * args.query_count, kGridWarps)),
                          kGridWarps * kWarpSize, kGridWarps * capacity * sizeof(int32_t)};
  launch(search_grids<T, fixed_dimensions>, shape, context, args, tables, sorted, capacity);
}

template <class T, int fixed_dimensions>
void run_with(const BallQuery<T>& args, const Context& context) {
  // The grid's four extra launches take about as long as this many distance tests.
  const bool is_large = args.size > 4096 && double(args.batch) * args.query_count * args.size > 3e7;
  if (args.size > 0 && args.count <= kMostGridNeighbours && context.prefers("grid", is_large)) {
    return run_grid<T, fixed_dimensions>(args, context);
  }
  const int blocks_per_cloud = int(ceil_divide(args.query_count, kScanWarps));
  launch(scan_clouds<T, fixed_dimensions>, {dim3(args.batch * blocks_per_cloud), kScanWarps * kWarpSize},
         context, args, blocks_per_cloud);
}

template <class T>
void run(const BallQuery<T>& args, const Context& context) {
  if constexpr (std::is_same_v<T, float>) {
    if (args.dimensions == 3) return run_with<T, 3>(args, context);
  }
  run_with<T, kAnyDimensions>(args, context);
}

}  // namespace
}  // namespace meshattn::cuda

MESHATTN_EXPORT_FLOATS(cuda, BallQuery)
