// `tiles` gives each query a thread, which keeps a few neighbours in registers while its block passes the
// cloud through shared memory. `warps` gives each query a warp with a neighbour in each lane, and passes over
// the cloud once for every 32 neighbours. Both meet points in index order, so a tie never displaces one.
// `buckets` searches a spatial index instead (bounding_hierarchy.cuh).
#include "cloud/held_point.cuh"
#include "knn/bounding_hierarchy.cuh"
#include "knn/neighbor_list.cuh"

namespace meshattn::cuda {
namespace {

constexpr int kThreads = 128;
// Without this bound, ptxas spills registers on some GPUs.
template <class T>
constexpr int kMinResidentBlocks = sizeof(T) == sizeof(float) ? 8 : 4;
constexpr int kMostPerThread = 4;
constexpr int kStep = 16;  // points whose sums a thread advances together, for each query coordinate it reads
constexpr int kLargestTile = 512;
constexpr int kTileBytes = 32 * 1024;

// A tile has a row of `tile_size` points for each coordinate. All lanes read the same word, a broadcast.
template <class T, int fixed_dimensions, int capacity>
__global__ void __launch_bounds__(kThreads) search_tiles(Knn<T> args, int tile_size) {
  MESHATTN_DYNAMIC_SHARED(T, tile);
  const int dimensions = fixed_dimensions ? fixed_dimensions : int(args.dimensions);
  const int64_t blocks_per_cloud = ceil_divide(args.query_count, kThreads);
  const int64_t cloud = blockIdx.x / blocks_per_cloud;
  const int64_t number = blockIdx.x % blocks_per_cloud * kThreads + threadIdx.x;
  const int64_t row = cloud * args.query_count + smaller(number, args.query_count - 1);
  const bool is_used = number < length_of(args.query_lengths, cloud, args.query_count);
  const int32_t length = length_of(args.lengths, cloud, args.size);
  const HeldPoint<T, fixed_dimensions> query(args.queries + row * dimensions);

  T best[capacity];
  int32_t indices[capacity];
#pragma unroll
  for (int place = 0; place < capacity; ++place) best[place] = kInfinity<T>, indices[place] = -1;

  for (int32_t first = 0; first < length; first += tile_size) {
    const T* points = args.points + (cloud * args.size + first) * dimensions;
    const int held = smaller(length - first, tile_size), padded = int(round_up(held, kStep));
    __syncthreads();
    for (int element = threadIdx.x; element < padded * dimensions; element += kThreads) {
      const int point = element / dimensions;
      tile[element % dimensions * tile_size + point] = point < held ? points[element] : kInfinity<T>;
    }
    __syncthreads();
    for (int offset = 0; is_used && offset < padded; offset += kStep) {
      T distances[kStep];
      sums_of_squares<fixed_dimensions>(distances, dimensions, [&](int64_t axis, int point) {
        // Rows are whole steps long. Saying so lets the compiler read four words at once.
        return tile[(int(axis) * (tile_size / kStep) + offset / kStep) * kStep + point] - query[axis];
      });
#pragma unroll
      for (int point = 0; point < kStep; ++point) {
        const T distance = distances[point];
        if (!(distance < best[capacity - 1])) continue;
#pragma unroll
        for (int place = capacity - 1; place >= 0; --place) {
          const int earlier = larger(place - 1, 0);
          if (place > 0 && distance < best[earlier]) {
            best[place] = best[earlier], indices[place] = indices[earlier];
          } else if (distance < best[place]) {
            best[place] = distance, indices[place] = first + offset + point;
          }
        }
      }
    }
  }

#pragma unroll
  for (int place = 0; place < capacity; ++place) {
    if (number >= args.query_count || place >= args.count) continue;
    args.squared_distances[row * args.count + place] = best[place];
    args.indices[row * args.count + place] = indices[place];
  }
}

template <class T, int fixed_dimensions>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks<T>) search_by_warps(Knn<T> args) {
  constexpr int kInFlight = 4;
  const int64_t row = global_thread_id() / kWarpSize, cloud = row / args.query_count;
  if (cloud >= args.batch) return;
  const int64_t dimensions = fixed_dimensions ? fixed_dimensions : args.dimensions;
  const HeldPoint<T, fixed_dimensions> query(args.queries + row * dimensions);
  const T* points = args.points + cloud * args.size * dimensions;
  const int32_t length = length_of(args.lengths, cloud, args.size);
  write_neighbors<true>(args, row, [&](NeighborList<T, true>& list) {
    for (int32_t first = 0; first < length; first += kInFlight * kWarpSize) {
      T distances[kInFlight];
      sums_of_squares<fixed_dimensions>(distances, dimensions, [&](int64_t axis, int step) {
        return points[smaller(first + step * kWarpSize + lane_id(), length - 1) * dimensions + axis] -
               query[axis];
      });
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
        const int32_t index = first + step * kWarpSize + lane_id();
        list.offer({distances[step], index}, index < length);
      }
    }
  });
}

template <class T, int fixed_dimensions>
void run_with(const Knn<T>& args, const Context& context) {
  const int64_t point_bytes = args.dimensions * sizeof(T);
  const int tile_size = int(smaller<int64_t>(kTileBytes / point_bytes / kStep * kStep, kLargestTile));
  const int64_t blocks = args.batch * ceil_divide(args.query_count, kThreads);
  // With few queries, a thread for each would leave most of the GPU idle.
  if (tile_size > 0 && args.count <= kMostPerThread &&
      context.prefers("tiles", 2 * blocks >= multiprocessor_count(context))) {
    return launch(args.count == 1 ? search_tiles<T, fixed_dimensions, 1>
                                  : search_tiles<T, fixed_dimensions, kMostPerThread>,
                  {dim3(blocks), kThreads, size_t(tile_size * point_bytes)}, context, args, tile_size);
  }
  launch(search_by_warps<T, fixed_dimensions>,
         {dim3(ceil_divide(args.batch * args.query_count, kThreads / kWarpSize)), kThreads}, context, args);
}

// Compares estimated nanoseconds. Only the time per pair of `warps` was measured, on an H200. With few
// queries, the latency of one warp bounds brute force.
bool is_hierarchy_faster(const Knn<float>& args) {
  const double query_count = double(args.batch) * args.query_count;
  const double pass_count = double(ceil_divide(args.count, kWarpSize));
  const double pair_time = args.count <= kMostPerThread ? 0.0005 : 0.0015;
  const double brute_force_time = pass_count * args.size * larger(query_count * pair_time, 2.0);
  const double build_time = 60000 + 0.3 * args.batch * args.size;
  return build_time + pass_count * query_count * 2 < brute_force_time;
}

template <class T>
void run(const Knn<T>& args, const Context& context) {
  if constexpr (std::is_same_v<T, float>) {
    if (can_sort_spatially(args) && context.prefers("buckets", is_hierarchy_faster(args)))
      return search_with_hierarchy(args, context);
    if (args.dimensions == 3) return run_with<T, 3>(args, context);
  }
  run_with<T, kAnyDimensions>(args, context);
}

}  // namespace
}  // namespace meshattn::cuda

MESHATTN_EXPORT_FLOATS(cuda, Knn)
