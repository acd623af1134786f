// Exact farthest point sampling with many samples per grid barrier.
//
// A point's priority is its squared distance to the accepted samples, then the lower index. If a point p
// lowers the distance of no point of higher priority, none of those lowers p's either, so the sequential
// algorithm picks p at its present distance. A round accepts such points together. Sorting the samples by
// the priority that they had when accepted gives the sequential order.
//
// The cloud is sorted spatially. A warp owns a bucket of consecutive points and proposes its best one; a
// block owns a group of 32 buckets. Distances are compared by their bits.
#include "farthest_point_sample/parallel_rounds.cuh"

#include "cloud/spatial_sort.cuh"
#include "farthest_point_sample/distance_histogram.cuh"

namespace meshattn::cuda {
namespace {

constexpr int kBucketsPerGroup = kWarpSize;
constexpr int kThreads = kBucketsPerGroup * kWarpSize;
constexpr int kMaxGroupCount = 128;  // per cloud
constexpr int kMinGroupSize = 256;   // points
constexpr int kMaxScanCount = 4;
constexpr int kLoadsInFlight = 2;
constexpr int32_t kInfinityBits = 0x7f800000;

struct Candidate {
  IndexedPoint point;
  int32_t distance;  // -1 if there is no point

  static __device__ __forceinline__ Candidate make_empty() { return {{{0, 0, 0}, INT32_MAX}, -1}; }

  __device__ __forceinline__ bool outranks(const Candidate& other) const {
    return distance > other.distance || (distance == other.distance && point.index < other.point.index);
  }

  // Whether accepting `other` would lower a point that outranks it.
  __device__ __forceinline__ bool blocks(const Candidate& other) const {
    return outranks(other) && bit_cast<int32_t>(point.compute_squared_distance(other.point)) < distance;
  }

  // True in exactly one lane, unless all are empty. All lanes call it together.
  __device__ __forceinline__ bool is_best_in_warp() const {
    const bool is_farthest = distance == warp_max(distance);
    return warp_min(is_farthest ? point.index : INT32_MAX) == point.index && distance >= 0;
  }
};

// A bucket or a group.
struct Region {
  BoundingBox box;
  Candidate best;

  __device__ __forceinline__ bool may_be_lowered_by(const IndexedPoint& sample) const {
    return bit_cast<int32_t>(box.compute_squared_distance(sample)) < best.distance;
  }

  __device__ __forceinline__ bool may_block(const Candidate& candidate) const {
    return best.outranks(candidate) && may_be_lowered_by(candidate.point);
  }
};

struct Workspace {
  SpatialOrder sorted;            // its key lists receive each sample's inverted distance and its index
  int32_t* distances;             // (batch, size), in sorted order
  Region* groups;                 // (batch, group_count)
  Region* buckets;                // (batch, group_count, kBucketsPerGroup)
  IndexedPoint* new_samples;      // like buckets: those of the last round
  DistanceHistogram* histograms;  // (batch): of the samples' distances
  int32_t* active_round_counts;   // (batch), at a launch's first cloud: the rounds that accepted a sample
  int group_count;
};

// One cloud's points, as one warp sees them. All lanes call everything here together.
struct Buckets {
  const IndexedPoint* points;
  int32_t* distances;
  int32_t size, bucket_size;

  // Calls visit(candidates, position of the first) over a bucket. Past its end, the candidates are empty.
  template <class Visit>
  __device__ __forceinline__ void for_each_chunk(int bucket, const Visit& visit) const {
    const int32_t end = smaller((bucket + 1) * bucket_size, size);
    for (int32_t first = bucket * bucket_size; first < end; first += kLoadsInFlight * kWarpSize) {
      Candidate candidates[kLoadsInFlight];
#pragma unroll
      for (int slot = 0; slot < kLoadsInFlight; ++slot) {
        const int32_t position = first + slot * kWarpSize + lane_id();
        candidates[slot] =
            position < end ? Candidate{points[position], distances[position]} : Candidate::make_empty();
      }
      visit(candidates, first + lane_id());
    }
  }

  // The start outranks infinity, so the first round accepts it, or else the lowest usable index.
  __device__ __forceinline__ void initialize(int bucket, int64_t start, Region& region) const {
    BoundingBox box = BoundingBox::make_empty();
    Candidate best = Candidate::make_empty();
    const int32_t end = smaller((bucket + 1) * bucket_size, size);
    for (int32_t position = bucket * bucket_size + lane_id(); position < end; position += kWarpSize) {
      const IndexedPoint point = points[position];
      const Candidate candidate{point, kInfinityBits + (point.index == start)};
      distances[position] = candidate.distance;
      box.include({point, point});
      if (candidate.outranks(best)) best = candidate;
    }
    box = box.reduce_over_warp();
    if (lane_id() == 0) region = {box, Candidate::make_empty()};
    __syncwarp();
    if (best.is_best_in_warp()) region.best = best;
  }

  // Lowers the bucket's distances for up to 32 samples, and updates its best point.
  __device__ __forceinline__ void add_samples(int bucket, const IndexedPoint* samples, int sample_count,
                                              Region& region) const {
    const unsigned near_samples =
        __ballot_sync(kAllLanes, lane_id() < sample_count && region.may_be_lowered_by(samples[lane_id()]));
    if (!near_samples) return;
    Candidate best = Candidate::make_empty();
    for_each_chunk(bucket, [&](Candidate(&candidates)[kLoadsInFlight], int32_t position) {
      int32_t lowest[kLoadsInFlight];
#pragma unroll
      for (int slot = 0; slot < kLoadsInFlight; ++slot) lowest[slot] = INT32_MAX;
      for (unsigned lanes = near_samples; lanes; lanes &= lanes - 1) {
        const IndexedPoint sample = samples[__ffs(lanes) - 1];
#pragma unroll
        for (int slot = 0; slot < kLoadsInFlight; ++slot) {
          const float distance = candidates[slot].point.compute_squared_distance(sample);
          lowest[slot] = smaller(bit_cast<int32_t>(distance), lowest[slot]);
        }
      }
#pragma unroll
      for (int slot = 0; slot < kLoadsInFlight; ++slot) {
        if (lowest[slot] < candidates[slot].distance)
          distances[position + slot * kWarpSize] = candidates[slot].distance = lowest[slot];
        if (candidates[slot].outranks(best)) best = candidates[slot];
      }
    });
    __syncwarp();
    if (best.is_best_in_warp()) region.best = best;
    __syncwarp();
  }

  __device__ __forceinline__ bool has_blocking_point(int bucket, const Candidate& candidate) const {
    bool is_blocked = false;
    for_each_chunk(bucket, [&](Candidate(&others)[kLoadsInFlight], int32_t) {
#pragma unroll
      for (int slot = 0; slot < kLoadsInFlight; ++slot) is_blocked |= others[slot].blocks(candidate);
    });
    return __any_sync(kAllLanes, is_blocked);
  }
};

// Whether a lane's region blocks the candidate: by its best point, or else as is_blocked_inside(lane) says.
template <class IsBlockedInside>
__device__ __forceinline__ bool is_blocked_by_regions(const Region* regions, int region_count,
                                                      const Candidate& candidate,
                                                      const IsBlockedInside& is_blocked_inside) {
  const Region region = regions[smaller(lane_id(), region_count - 1)];
  if (__any_sync(kAllLanes, region.best.blocks(candidate))) return true;
  unsigned lanes = __ballot_sync(kAllLanes, lane_id() < region_count && region.may_block(candidate));
  for (; lanes; lanes &= lanes - 1) {
    if (is_blocked_inside(__ffs(lanes) - 1)) return true;
  }
  return false;
}

// Rejecting a candidate only delays it, so the search gives up after kMaxScanCount buckets. The cloud's
// best point needs no scan, and so every round makes progress.
__device__ __forceinline__ bool is_blocked(const Candidate& candidate, const Buckets& cloud,
                                           const Region* groups, int group_count, const Region* buckets) {
  int scan_count = 0;
  for (int first_group = 0; first_group < group_count; first_group += kWarpSize) {
    const auto is_blocked_in_group = [&](int group) {
      const int first_bucket = (first_group + group) * kBucketsPerGroup;
      return is_blocked_by_regions(buckets + first_bucket, kBucketsPerGroup, candidate, [&](int bucket) {
        return ++scan_count > kMaxScanCount || cloud.has_blocking_point(first_bucket + bucket, candidate);
      });
    };
    if (is_blocked_by_regions(groups + first_group, group_count - first_group, candidate,
                              is_blocked_in_group))
      return true;
  }
  return false;
}

__global__ void __launch_bounds__(kThreads)
    accept_samples(FarthestPointSample<float> args, Workspace workspace, int first_cloud) {
  MESHATTN_SHARED(Region, own_buckets, kBucketsPerGroup);
  MESHATTN_SHARED(Region, own_group, 1);
  MESHATTN_SHARED(Region, groups, kMaxGroupCount);
  MESHATTN_SHARED(int32_t, near_sample_count, 1);
  MESHATTN_SHARED(int32_t, min_distance, 1);
  MESHATTN_DYNAMIC_SHARED(IndexedPoint, near_samples);
  const int thread = threadIdx.x, group_count = workspace.group_count;
  const int cloud = first_cloud + blockIdx.x / group_count, group = blockIdx.x % group_count;
  const int bucket_count = group_count * kBucketsPerGroup, bucket = group * kBucketsPerGroup + warp_id();
  const int32_t size = workspace.sorted.sizes[cloud];
  const Buckets points{workspace.sorted.points + cloud * args.size, workspace.distances + cloud * args.size,
                       size, (size + bucket_count - 1) / bucket_count};
  Region* const buckets = workspace.buckets + int64_t(cloud) * bucket_count;
  IndexedPoint* const new_samples = workspace.new_samples + int64_t(cloud) * bucket_count;
  int32_t* const sample_count = workspace.sorted.key_lists.sizes + cloud;

  points.initialize(bucket, args.starts ? args.starts[cloud] : args.start, own_buckets[warp_id()]);
  __syncthreads();
  if (warp_id() == 0) {
    const BoundingBox box = own_buckets[lane_id()].box.reduce_over_warp();
    // Points at distance 0 are left to write_indices.
    if (thread == 0) *own_group = {box, Candidate::make_empty()}, *near_sample_count = 0, *min_distance = 1;
    if (thread == 0 && group == 0) *sample_count = 0;
    __syncwarp();
  }

  for (int32_t round = 0, old_sample_count = 0;; ++round) {
    // Publish the best points.
    if (warp_id() == 0) {
      const Region region = own_buckets[lane_id()];
      buckets[group * kBucketsPerGroup + lane_id()] = region;
      if (region.best.is_best_in_warp()) own_group->best = region.best;
      __syncwarp();
      if (thread == 0) workspace.groups[int64_t(cloud) * group_count + group] = *own_group;
      if (thread == 0) *near_sample_count = 0;
    }
    sync_grid();

    // Accept those that nothing blocks.
    if (thread < group_count) groups[thread] = workspace.groups[int64_t(cloud) * group_count + thread];
    const Candidate candidate = own_buckets[warp_id()].best;
    const bool is_proposed = candidate.distance >= *min_distance &&
                             !__any_sync(kAllLanes, own_buckets[lane_id()].best.blocks(candidate));
    __syncthreads();
    if (is_proposed && !is_blocked(candidate, points, groups, group_count, buckets) && lane_id() == 0) {
      const int32_t entry = atomicAdd(sample_count, 1);
      workspace.histograms[cloud].add(candidate.distance);
      atomicMax(workspace.active_round_counts + first_cloud, round + 1);
      new_samples[entry - old_sample_count] = candidate.point;
      workspace.sorted.key_lists.keys[cloud * args.size + entry] =
          uint64_t(~uint32_t(candidate.distance)) << 32 | uint32_t(candidate.point.index);
    }
    sync_grid();

    // Update the distances.
    const int32_t new_sample_count = *sample_count - old_sample_count;
    if (workspace.active_round_counts[first_cloud] <= round) return;
    old_sample_count += new_sample_count;
    for (int entry = thread; entry < new_sample_count; entry += kThreads) {
      const IndexedPoint sample = new_samples[entry];
      if (own_group->may_be_lowered_by(sample)) near_samples[atomicAdd(near_sample_count, 1)] = sample;
    }
    // A point that `count` samples outrank cannot be among the results. The rounds end when none is left.
    if (warp_id() == kBucketsPerGroup - 1 && old_sample_count >= args.count) {
      const int32_t bound = workspace.histograms[cloud].find_lower_bound(int32_t(args.count));
      if (lane_id() == 0) *min_distance = larger(bound, 1);
    }
    __syncthreads();
    for (int first = 0; first < *near_sample_count; first += kWarpSize)
      points.add_samples(bucket, near_samples + first, *near_sample_count - first, own_buckets[warp_id()]);
    __syncthreads();
  }
}

// A block per cloud. If the rounds accepted fewer than `count` samples, every other usable point is at
// distance 0, and those follow in index order.
__global__ void __launch_bounds__(kThreads)
    write_indices(FarthestPointSample<float> args, Workspace workspace, const uint64_t* sorted_keys) {
  MESHATTN_SHARED(int32_t, warp_counts, kThreads / kWarpSize);
  const int64_t cloud = blockIdx.x;
  const uint64_t* const keys = sorted_keys + cloud * args.size;
  int64_t* const indices = args.indices + cloud * args.count;
  int32_t written_count = int32_t(smaller<int64_t>(workspace.sorted.key_lists.sizes[cloud], args.count));
  for (int32_t rank = threadIdx.x; rank < written_count; rank += kThreads)
    indices[rank] = uint32_t(keys[rank]);
  const int32_t result_count = int32_t(smaller<int64_t>(workspace.sorted.sizes[cloud], args.count));
  for (int64_t rank = result_count + threadIdx.x; rank < args.count; rank += kThreads) indices[rank] = -1;
  if (written_count == result_count) return;

  const int32_t length = length_of(args.lengths, cloud, args.size);
  bool* const is_sampled = reinterpret_cast<bool*>(workspace.distances + cloud * args.size);
  for (int32_t index = threadIdx.x; index < length; index += kThreads) is_sampled[index] = false;
  __syncthreads();
  for (int32_t rank = threadIdx.x; rank < written_count; rank += kThreads)
    is_sampled[uint32_t(keys[rank])] = true;
  for (int32_t index = threadIdx.x; written_count < result_count; index += kThreads) {
    __syncthreads();
    const bool is_next =
        index < length && !is_sampled[index] &&
        is_finite_point(args.points + (cloud * args.size + index) * args.dimensions, args.dimensions);
    const int32_t lane_total = running_sum(int32_t(is_next));
    if (lane_id() == kWarpSize - 1) warp_counts[warp_id()] = lane_total;
    __syncthreads();
    const int32_t warp_count = warp_counts[lane_id()];
    const int32_t rank = written_count + warp_sum(lane_id() < warp_id() ? warp_count : 0) + lane_total - 1;
    if (is_next && rank < result_count) indices[rank] = index;
    written_count += warp_sum(warp_count);
  }
}

}  // namespace

void sample_in_parallel_rounds(const FarthestPointSample<float>& args, const Context& context) {
  const int64_t max_block_count = multiprocessor_count(context);
  const int64_t clouds_per_launch = ceil_divide(args.batch, ceil_divide(args.batch, max_block_count));
  const int group_count = int(smaller<int64_t>(
      smaller(max_block_count / clouds_per_launch, ceil_divide(args.size, kMinGroupSize)), kMaxGroupCount));
  const int bucket_count = group_count * kBucketsPerGroup;
  const Workspace workspace = in_scratch(context, [&](Arena& arena) {
    return Workspace{SpatialOrder::allocate(arena, args.batch, args.size),
                     arena.take<int32_t>(args.batch * args.size),
                     arena.take<Region>(args.batch * group_count),
                     arena.take<Region>(args.batch * bucket_count),
                     arena.take<IndexedPoint>(args.batch * bucket_count),
                     arena.take<DistanceHistogram>(args.batch),
                     arena.take<int32_t>(args.batch),
                     group_count};
  });
  fill_bytes(workspace.histograms, 0,
             uintptr_t(workspace.active_round_counts + args.batch) - uintptr_t(workspace.histograms),
             context);
  sort_spatially(args.points, args.lengths, args.dimensions, workspace.sorted, context);
  for (int64_t first_cloud = 0; first_cloud < args.batch; first_cloud += clouds_per_launch) {
    const int64_t block_count = smaller(clouds_per_launch, args.batch - first_cloud) * group_count;
    launch(accept_samples, {dim3(block_count), kThreads, bucket_count * sizeof(IndexedPoint), true}, context,
           args, workspace, int(first_cloud));
  }
  launch(write_indices, {dim3(args.batch), kThreads}, context, args, workspace,
         sort_keys(workspace.sorted.key_lists, context));
}

}  // namespace meshattn::cuda
