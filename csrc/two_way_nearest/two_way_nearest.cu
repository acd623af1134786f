// `tensor_cores` screens float32 points in TF32 (tf32_plan.cuh). `products` is the general path, for float64
// and for GPUs before sm_80: a block scores one group of rows against one of columns, tile by tile, and a
// warp then searches for each point.
#include <utility>

#include "core/patch.cuh"
#include "core/warp.cuh"
#include "two_way_nearest/screening.h"
#include "two_way_nearest/searches.h"
#include "two_way_nearest/tf32_search.cuh"
#include "two_way_nearest/tf32_sweep.cuh"

namespace meshattn::cuda {
namespace {

using namespace tiles;

template <class T>
using Side = screening::Side<T, kSide>;
template <class T>
using Plan = screening::Plan<T, kSide>;

template <class T>
__global__ void estimate_centers(const T* points, T* centers, int64_t batch, int64_t count,
                                 int64_t dimensions) {
  const int64_t item = global_thread_id(), cloud = item / dimensions;
  if (cloud < batch)
    centers[item] =
        screening::estimate_center(points + cloud * count * dimensions, count, dimensions, item % dimensions);
}

// A block transposes a panel through shared memory, so that both its reads and its writes are coalesced.
// With centres it subtracts them, and writes the norms too.
template <class T>
__global__ void __launch_bounds__(kSide) pack(Side<T> side, const T* centres) {
  constexpr int kStride = kWarpSize + 1;
  MESHATTN_SHARED(T, staging, kSide * kStride);
  const int64_t cloud = blockIdx.x / side.panels, number = blockIdx.x % side.panels, first = number * kSide;
  T norm = 0;
  for (int64_t run = 0; run < side.dimensions; run += kWarpSize) {
    const int length = int(smaller<int64_t>(side.dimensions - run, kWarpSize));
    __syncthreads();
    if (lane_id() < length) {
      const T origin = centres ? centres[cloud * side.dimensions + run + lane_id()] : 0;
#pragma unroll 8
      for (int point = warp_id(); point < kSide; point += kSide / kWarpSize) {
        staging[point * kStride + lane_id()] =
            first + point < side.count ? side.point(cloud, first + point)[run + lane_id()] - origin
                                       : screening::kNotANumber<T>;
      }
    }
    __syncthreads();
    for (int axis = 0; axis < length; ++axis) {
      const T value = staging[threadIdx.x * kStride + axis];
      side.panel(cloud, number)[(run + axis) * kSide + threadIdx.x] = value;
      norm = multiply_add(value, value, norm);
    }
  }
  if (centres) side.norms_of(cloud)[first + threadIdx.x] = norm;
}

// A thread's share of one run of a panel, on its way to shared memory.
template <class T>
struct Fetched {
  static constexpr int kStep = kThreads / kThreadsAcross, kPasses = kStagedDepth / kStep;
  Quad<T> quads[kPasses];

  __device__ __forceinline__ void fetch(const T* panel, int64_t run, int64_t dimensions) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int64_t axis =
          smaller<int64_t>(run + pass * kStep + threadIdx.x / kThreadsAcross, dimensions - 1);
      quads[pass] = quad(panel + axis * kSide + patch_left());
    }
  }

  __device__ __forceinline__ void stage(T* staged) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      quad(staged + (pass * kStep + threadIdx.x / kThreadsAcross) * kPitch + patch_left()) = quads[pass];
  }
};

// Each run is fetched while the one before it is multiplied.
template <class T>
__device__ __forceinline__ void multiply_panels(Patch<T>& sums, const T* rows, const T* columns,
                                                int64_t dimensions, T* staging) {
  T* const staged_columns = staging + kStagedDepth * kPitch;
  Fetched<T> of_rows, of_columns;
  of_rows.fetch(rows, 0, dimensions), of_columns.fetch(columns, 0, dimensions);
  for (int64_t run = 0; run < dimensions; run += kStagedDepth) {
    __syncthreads();
    of_rows.stage(staging), of_columns.stage(staged_columns);
    __syncthreads();
    of_rows.fetch(rows, run + kStagedDepth, dimensions),
        of_columns.fetch(columns, run + kStagedDepth, dimensions);
    add_staged_products(sums, staging, staged_columns, int(smaller<int64_t>(dimensions - run, kStagedDepth)));
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) sweep(Side<T> rows, Side<T> columns) {
  MESHATTN_SHARED(T, staging, kStagingSize);
  const int64_t cloud = blockIdx.x / int(columns.groups), column_group = blockIdx.x % int(columns.groups);
  const int64_t row_group = blockIdx.y, first_across = columns.first_panel(column_group);
  for (int64_t across = first_across; across < columns.first_panel(column_group + 1); ++across) {
    const Quad<T> column_norms = quad(columns.norms_of(cloud) + across * kSide + patch_left());
    Quad<T> column_least = {{kInfinity<T>, kInfinity<T>, kInfinity<T>, kInfinity<T>}};
    for (int64_t down = rows.first_panel(row_group); down < rows.first_panel(row_group + 1); ++down) {
      Patch<T> products = {};
      multiply_panels(products, rows.panel(cloud, down), columns.panel(cloud, across), rows.dimensions,
                      staging);
      const T* const row_norms = rows.norms_of(cloud) + down * kSide + patch_top();
      T* const row_least = rows.least_in(cloud, column_group) + down * kSide + patch_top();
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        T least = kInfinity<T>;
#pragma unroll
        for (int column = 0; column < kQuad; ++column) {
          const T score = screening::score(row_norms[row], column_norms.at[column], products[row].at[column]);
          least = smaller(score, least);
          column_least.at[column] = smaller(score, column_least.at[column]);
        }
        least = warp_min<kThreadsAcross>(least);
        if (patch_left() == 0)
          row_least[row] = across == first_across ? least : smaller(least, row_least[row]);
      }
    }
    __syncthreads();
    quad(staging + threadIdx.x * kQuad) = column_least;
    __syncthreads();
    if (threadIdx.x < kSide) {
      T least = kInfinity<T>;
      for (int band = 0; band < kSide / kThreadRows; ++band)
        least = smaller(staging[band * kSide + threadIdx.x], least);
      columns.least_in(cloud, row_group)[across * kSide + threadIdx.x] = least;
    }
  }
}

// Each lane meets its points in index order, so a tie never displaces one.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) search(Side<T> queries, Side<T> points, int64_t batch) {
  const int64_t row = global_thread_id() / kWarpSize, cloud = row / queries.count,
                number = row % queries.count;
  if (cloud >= batch) return;
  const T* const query = queries.point(cloud, number);
  T least = kInfinity<T>;
  for (int group = lane_id(); group < points.groups; group += kWarpSize)
    least = smaller(queries.least_in(cloud, group)[number], least);
  const T limit =
      screening::score_limit(warp_min(least), queries.norms_of(cloud)[number], query, queries.dimensions);

  T best = kInfinity<T>;
  int32_t nearest = -1;
  for (int first = 0; first < points.groups; first += kWarpSize) {
    const int own = first + lane_id();
    const bool is_chosen = own < points.groups && queries.least_in(cloud, own)[number] <= limit;
    for (unsigned votes = __ballot_sync(kAllLanes, is_chosen); votes; votes &= votes - 1) {
      const int group = first + __ffs(votes) - 1;
      for (int64_t panel = points.first_panel(group); panel < points.first_panel(group + 1); ++panel) {
        const T* const coordinates = points.panel(cloud, panel) + lane_id();
        T distances[kSide / kWarpSize];
        sums_of_squares<kAnyDimensions>(distances, points.dimensions, [&](int64_t axis, int part) {
          return coordinates[axis * kSide + part * kWarpSize] - query[axis];
        });
#pragma unroll
        for (int part = 0; part < kSide / kWarpSize; ++part) {
          if (distances[part] < best)
            best = distances[part], nearest = int32_t(panel * kSide) + part * kWarpSize + lane_id();
        }
      }
    }
  }
  const T overall = warp_min(best);
  nearest = warp_min(best == overall ? nearest : INT32_MAX);
  if (lane_id() == 0) queries.nearest[row] = nearest;
}

template <class T>
void run_products(const TwoWayNearest<T>& args, const Context& context) {
  const Plan<T> plan = in_scratch(context, [&](Arena& arena) { return Plan<T>(args, arena); });
  const Side<T>&rows = plan.rows, &columns = plan.columns;
  const auto pack_both = [&](const T* centres) {
    for (const Side<T>& side : {rows, columns})
      launch(pack<T>, {dim3(args.batch * side.panels), kSide}, context, side, centres);
  };
  const auto answer = [&](const Side<T>& queries, const Side<T>& points) {
    const int64_t blocks = ceil_divide(args.batch * queries.count, kThreads / kWarpSize);
    launch(search<T>, {dim3(blocks), kThreads}, context, queries, points, args.batch);
  };

  launch(estimate_centers<T>, thread_per_item(args.batch * args.dimensions), context, columns.points,
         plan.centres, args.batch, columns.count, args.dimensions);
  pack_both(plan.centres);
  launch(sweep<T>, {dim3(args.batch * columns.groups, rows.groups), kThreads}, context, rows, columns);
  pack_both(nullptr);
  answer(rows, columns);
  answer(columns, rows);
}

void run_tensor_cores(const TwoWayNearest<float>& args, const Context& context) {
  namespace screen = tf32_screen;
  const int step_count =
      int(round_up(ceil_divide(args.dimensions, screen::kStepDimensions), screen::kStepsPerStage));
  const screen::Plan plan = in_scratch(context, [&](Arena& arena) {
    screen::TiledClouds rows(args.x, args.x_to_y, args.x_count), columns(args.y, args.y_to_x, args.y_count);
    if (rows.point_count > columns.point_count) std::swap(rows, columns);
    rows.allocate_scratch(arena, args.batch, step_count, columns.group_count);
    columns.allocate_scratch(arena, args.batch, step_count, rows.group_count);
    return screen::Plan{rows,       columns,
                        args.batch, int32_t(args.dimensions),
                        step_count, arena.take<float>(args.batch * args.dimensions)};
  });
  const screen::TiledClouds &rows = plan.rows, &columns = plan.columns;
  const int64_t pack_blocks = args.batch * (rows.tile_count + columns.tile_count) * screen::kFragmentsPerStep;
  const int64_t search_blocks = args.batch * screen::count_search_blocks(plan);

  launch(estimate_centers<float>, thread_per_item(args.batch * args.dimensions), context, columns.points,
         plan.centers, args.batch, columns.point_count, args.dimensions);
  launch(screen::pack_fragments, {dim3(pack_blocks), screen::kPackWarpCount * kWarpSize}, context, plan);
  launch(screen::sweep_tiles,
         {dim3(args.batch * columns.group_count, rows.group_count), screen::kSweepThreadCount}, context,
         plan);
  launch(screen::search_candidates, {dim3(search_blocks), screen::kSearchWarpCount * kWarpSize}, context,
         plan);
}

template <class T>
void run(const TwoWayNearest<T>& args, const Context& context) {
  if (context.prefers("searches", args.dimensions <= 4 || smaller(args.x_count, args.y_count) < 16))
    return search_each_way<Target::cuda>(args, context);
  if constexpr (std::is_same_v<T, float>) {
    if (context.prefers("tensor_cores", true) && args.dimensions <= tf32_screen::kMaxDimensions &&
        has_tensor_cores(tf32_screen::sweep_tiles, context))
      return run_tensor_cores(args, context);
  }
  run_products(args, context);
}

}  // namespace
}  // namespace meshattn::cuda

MESHATTN_EXPORT_FLOATS(cuda, TwoWayNearest)
