// Each pass merges four sorted runs into one. A thread finds its key's position by binary search in the other
// three runs. Runs shorter than a tile are merged in shared memory.
#include "cloud/key_sort.cuh"

#include <utility>

#include "core/launch.cuh"

namespace meshattn::cuda {
namespace {

constexpr int kMergeWays = 4;
constexpr int kTileSize = 1024;  // a power of kMergeWays

// Merges the runs of `run_length` keys, a power of two, by moving source[position] to `destination`.
__device__ __forceinline__ void merge_key(const uint64_t* source, uint64_t* destination, int32_t size,
                                          int32_t run_length, int32_t position) {
  if (position >= size) return;
  const uint64_t key = source[position];
  const int32_t run_start = position & -run_length;
  int32_t starts[kMergeWays - 1], sizes[kMergeWays - 1], ranks[kMergeWays - 1];
#pragma unroll
  for (int run = 0; run < kMergeWays - 1; ++run) {
    starts[run] = run_start ^ (run + 1) * run_length;
    sizes[run] = smaller(size - starts[run], run_length), ranks[run] = 0;
  }
  for (int32_t step = run_length; step > 0; step /= 2) {
    uint64_t probes[kMergeWays - 1];  // loaded together, so that their latencies overlap
#pragma unroll
    for (int run = 0; run < kMergeWays - 1; ++run)
      probes[run] = source[ranks[run] + step <= sizes[run] ? starts[run] + ranks[run] + step - 1 : position];
#pragma unroll
    for (int run = 0; run < kMergeWays - 1; ++run) ranks[run] += probes[run] < key ? step : 0;
  }
  int32_t merged_position = (position & -(kMergeWays * run_length)) + position - run_start;
#pragma unroll
  for (int run = 0; run < kMergeWays - 1; ++run) merged_position += ranks[run];
  destination[merged_position] = key;
}

__global__ void __launch_bounds__(kTileSize) sort_tiles(KeyLists lists, int tile_count) {
  MESHATTN_SHARED(uint64_t, tiles, 2 * kTileSize);
  const int list = blockIdx.x / tile_count, first = blockIdx.x % tile_count * kTileSize, thread = threadIdx.x;
  const int32_t size = smaller(lists.sizes[list] - first, kTileSize);
  if (size <= 0) return;
  uint64_t* const keys = lists.keys + list * lists.capacity + first;
  int source = 0;
  if (thread < size) tiles[thread] = keys[thread];
  __syncthreads();
  for (int32_t run_length = 1; run_length < size; run_length *= kMergeWays, source ^= kTileSize) {
    merge_key(tiles + source, tiles + (source ^ kTileSize), size, run_length, thread);
    __syncthreads();
  }
  if (thread < size) keys[thread] = tiles[source + thread];
}

__global__ void __launch_bounds__(kTileSize) merge_runs(KeyLists lists, int tile_count, int32_t run_length) {
  const int list = blockIdx.x / tile_count;
  merge_key(lists.keys + list * lists.capacity, lists.buffer + list * lists.capacity, lists.sizes[list],
            run_length, blockIdx.x % tile_count * kTileSize + threadIdx.x);
}

}  // namespace

const uint64_t* sort_keys(const KeyLists& lists, const Context& context) {
  const int tile_count = int(ceil_divide(lists.capacity, kTileSize));
  const LaunchShape shape{dim3(lists.batch * tile_count), kTileSize};
  launch(sort_tiles, shape, context, lists, tile_count);
  KeyLists current = lists;
  for (int64_t run_length = kTileSize; run_length < lists.capacity; run_length *= kMergeWays) {
    launch(merge_runs, shape, context, current, tile_count, int32_t(run_length));
    std::swap(current.keys, current.buffer);
  }
  return current.keys;
}

}  // namespace meshattn::cuda
